#include "client/cli/io/format.h"

#include <absl/strings/ascii.h>

#include "client/cli/io/npy.h"
#include "core/base/status.h"

namespace tensorops::cli {

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  if (name == "table") return Format::kTable;
  if (name == "csv") return Format::kCsv;
  if (name == "tsv") return Format::kTsv;
  if (name == "json") return Format::kJson;
  if (name == "npy") return Format::kNpy;
  if (name == "pb") return Format::kProto;
  return InvalidArgument("the format is {}, but needs to be table, csv, tsv, json, npy or pb",
                         Quoted(name));
}

std::optional<Format> FormatOfExtension(std::string_view path) {
  const size_t dot = path.rfind('.');
  if (dot == path.npos) return std::nullopt;
  const auto format = ParseFormat(absl::AsciiStrToLower(std::string(path.substr(dot + 1))));
  if (!format.ok() || *format == Format::kTable) return std::nullopt;
  return *format;
}

absl::StatusOr<Format> ChooseInputFormat(Input& input, const ReadOptions& options) {
  if (options.format) return *options.format;
  if (const std::optional<Format> format = FormatOfExtension(input.name())) return *format;
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(256));
  if (start.starts_with(kNpyMagic)) return Format::kNpy;
  // The tag of a TensorProto's dtype.
  if (start.starts_with('\x08')) return Format::kProto;
  const size_t first = start.find_first_not_of("\xef\xbb\xbf \t\r\n");
  if (first != start.npos && (start[first] == '[' || start[first] == '{')) return Format::kJson;
  return Format::kCsv;
}

}  // namespace tensorops::cli
