#pragma once

#include "client/cli/command_line.h"
#include "client/cli/connection.h"

namespace tensorops::cli {

void AddOpCommands(const Command& root);
void AddServerCommands(const Command& root);
void AddBackupCommands(const Command& root);
// The load test opens connections of its own, as `connection` describes them.
void AddLoadCommand(const Command& root, const ConnectionOptions& connection);

void AddTransferCommands(const Command& map);
void AddEntryCommands(const Command& map);
void AddMapCommands(const Command& map);

void AddTableCommands(const Command& table);
void AddPipelineCommands(const Command& pipeline);

}  // namespace tensorops::cli
