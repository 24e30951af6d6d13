#include "wire/pipeline_text.h"

#include <absl/strings/ascii.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <string>

#include "core/base/status.h"

namespace tensorops::wire {
namespace {

// Protobuf's messages quote the file, at any length and with any bytes.
std::string Printable(const std::string& message) {
  std::string line = message.substr(0, 300);
  for (char& byte : line) byte = absl::ascii_isprint(static_cast<unsigned char>(byte)) ? byte : ' ';
  return line;
}

// Older protobuf drops these, so a NaN that was saved as null would shift every later boundary.
bool HasNullInList(std::string_view json) {
  for (size_t at = 0; (at = json.find("null", at + 1)) != std::string_view::npos;) {
    const size_t before = json.find_last_not_of(" \t\r\n", at - 1);
    if (before != std::string_view::npos && (json[before] == '[' || json[before] == ','))
      return true;
  }
  return false;
}

class FirstError final : public google::protobuf::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION < 4022000
  void AddError(int line, int column, const std::string& message) override {
#else
  void RecordError(int line, int column, absl::string_view message) override {
#endif
    status.Update(InvalidArgument("line {}, column {}: {}", line + 1, column + 1,
                                  Printable(std::string(message))));
  }

  absl::Status status;
};

}  // namespace

std::optional<PipelineFormat> PipelineFormatOf(std::string_view file_name) {
  const std::string lower = absl::AsciiStrToLower(std::string(file_name));
  if (lower.ends_with(".json")) return PipelineFormat::kJson;
  if (lower.ends_with(".txtpb")) return PipelineFormat::kText;
  return std::nullopt;
}

absl::StatusOr<v1::Pipeline> ParsePipeline(std::string_view text, PipelineFormat format) {
  if (text.find('\0') != std::string_view::npos) {
    return InvalidArgument("it has NUL bytes, as UTF-16 does; save it as UTF-8");
  }
  const std::string body(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
  v1::Pipeline pipeline;
  if (format == PipelineFormat::kJson) {
    if (HasNullInList(body)) return InvalidArgument("a list in it has null in place of a value");
    const auto parsed = google::protobuf::util::JsonStringToMessage(body, &pipeline);
    if (parsed.ok()) return pipeline;
    return InvalidArgument("it is not a pipeline in JSON: {}",
                           Printable(std::string(parsed.message())));
  }
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(body, &pipeline)) return pipeline;
  return error.status.ok() ? InvalidArgument("it is not a pipeline in text format") : error.status;
}

}  // namespace tensorops::wire
