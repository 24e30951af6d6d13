#pragma once

#include <string>
#include <vector>

#include "client/cli/command_line.h"

// Descriptions of maps, pipelines and servers, as aligned text or as JSON.
namespace tensorops::cli {

struct ReportOptions {
  Command command;
  const Parameter& format = command.Option("-f,--format FORMAT", "table or json [table]");

  absl::Status Print(const MapInfo& map) const;
  absl::Status Print(const std::vector<MapInfo>& maps) const;
  absl::Status Print(const std::vector<TableInfo>& tables) const;
  absl::Status Print(const std::vector<PipelineInfo>& pipelines) const;
  // Describes the versions of one pipeline.
  absl::Status PrintVersions(const std::vector<VersionedPipeline>& versions) const;
  absl::Status Print(const ServerInfo& server) const;
};

// "items: 3 entries, int64 -> float32[2]", on a line.
std::string Synopsis(const MapInfo& map);
// "items: 3 rows by id: int64, with price: float32, tags: int64[8]", on a line.
std::string Synopsis(const TableInfo& table);

// A line for each entry, with its time and a bar.
std::string ProfileTable(const std::vector<ProfileEntry>& profile);

// "ids: int64[-1,8], price: float32[-1]", or "nothing".
std::string InputsText(const ByName<TensorSpec>& inputs);

}  // namespace tensorops::cli
