#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// For the files that do not go through RocksDB. Failures are STORE_FULL or STORE_UNAVAILABLE.
namespace tensorops::disk {

// From errno.
absl::Status FileError(std::string_view action, const std::filesystem::path& path);

absl::StatusOr<std::string> ReadWhole(const std::filesystem::path& path);
// Of a file or a directory.
absl::Status Sync(const std::filesystem::path& path);
// Makes the contents and the name durable.
absl::Status WriteSynced(const std::filesystem::path& path, std::string_view bytes);

// The files whose names start with a number and end with `suffix`, by that number.
std::vector<std::pair<uint64_t, std::filesystem::path>> NumberedFiles(
    const std::filesystem::path& directory, std::string_view suffix);

}  // namespace tensorops::disk
