#pragma once

#include "client/cli/command_line.h"
#include "client/cli/connection.h"

namespace tensorops::cli {

// Does a command's work on a Parquet file, given the arguments for `python -m tensorops`.
using RunParquet = std::function<absl::Status(const std::vector<std::string>& arguments)>;

void AddOpCommands(const Command& root);
void AddServerCommands(const Command& root);
void AddBackupCommands(const Command& root);
// The load test opens connections of its own, as `connection` describes them.
void AddLoadCommand(const Command& root, const ConnectionOptions& connection);

void AddTransferCommands(const Command& map, const RunParquet& run_parquet);
void AddEntryCommands(const Command& map);
void AddMapCommands(const Command& map);

void AddTableCommands(const Command& table, const RunParquet& run_parquet);
void AddPipelineCommands(const Command& pipeline);

}  // namespace tensorops::cli
