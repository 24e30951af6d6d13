#pragma once

#include <string>
#include <vector>

#include "client/cli/command_line.h"

// Descriptions of maps and servers, as aligned text or as JSON.
namespace tensorops::cli {

struct ReportOptions {
  Command command;
  const Parameter& format = command.Option("-f,--format FORMAT", "table or json [table]");

  absl::Status Print(const MapInfo& map) const;
  absl::Status Print(const std::vector<MapInfo>& maps) const;
  absl::Status Print(const ServerInfo& server) const;
};

// "items: 3 entries, int64 -> float32[2]", on a line.
std::string Synopsis(const MapInfo& map);

}  // namespace tensorops::cli
