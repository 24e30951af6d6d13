#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

// Which files of a folder hold a table's rows, and what the names of its partitions say.
namespace tensorops::cli::parquet {

struct PartPath {
  // From the table's folder.
  std::filesystem::path relative;
  // The values in the folders named COLUMN=VALUE above the file. A null is absent.
  std::map<std::string, std::optional<std::string>> partition = {};
};

// The committed parts, in the order of their numbers. INVALID_ARGUMENT if there are none, or if
// committed rows cannot be told from others.
absl::StatusOr<std::vector<PartPath>> FindParts(const std::filesystem::path& folder);

}  // namespace tensorops::cli::parquet
