#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "client/cli/io/input.h"

namespace tensorops::cli {

// kTable is for people, and is never read back.
enum class Format { kTable, kCsv, kTsv, kJson, kNpy, kProto };

// "table", "csv", "tsv", "json", "npy" or "pb".
absl::StatusOr<Format> ParseFormat(std::string_view name);
std::optional<Format> FormatOfExtension(std::string_view path);

// What the user says about the files to read. Whatever is absent is worked out from each file.
struct ReadOptions {
  std::optional<Format> format = {};
  std::optional<char> delimiter = {};
  std::optional<bool> has_header = {};
  bool decimal_comma = false;
};

// By the options, else by the input's extension, else by its first bytes.
absl::StatusOr<Format> ChooseInputFormat(Input& input, const ReadOptions& options);

}  // namespace tensorops::cli
