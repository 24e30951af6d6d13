#pragma once

#include <optional>

#include "client/cli/command_line.h"
#include "client/cli/io/streams.h"

namespace tensorops::cli {

// The options that say how a map's keys, or its values, are read.
class SideOptions {
 public:
  static SideOptions Keys(const Command& command);
  static SideOptions Values(const Command& command);

  // `spec` is that of the map that they are meant for, if it is known.
  absl::StatusOr<Selection> Select(const std::optional<MapSpec>& spec) const;

 private:
  SideOptions(bool is_key, const Parameter& type, const Parameter& columns)
      : is_key_(is_key), type_(type), columns_(columns) {}

  bool is_key_;
  const Parameter& type_;
  const Parameter& columns_;
};

}  // namespace tensorops::cli
