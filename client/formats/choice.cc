// Which format a name, an extension or a file's first bytes stand for.

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "client/formats/files.h"
#include "client/formats/foreign.h"
#include "client/formats/safetensors_shards.h"
#include "client/io/lines.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// The path's extension in lower case, without its dot.
std::string ExtensionOf(std::string_view path) {
  const size_t dot = path.rfind('.');
  return dot == path.npos ? "" : absl::AsciiStrToLower(std::string(path.substr(dot + 1)));
}

const Format* Recognise(const Sample& sample, std::initializer_list<const Format*> formats) {
  const auto* const found = std::find_if(
      formats.begin(), formats.end(), [&](const Format* each) { return each->recognises(sample); });
  return found == formats.end() ? nullptr : *found;
}

bool IsOneObject(const Sample& sample) {
  return sample.lines.size() == 1 && sample.lines[0].find('{') < sample.lines[0].find('[');
}

// CSV is the default. Word vectors and vocabularies are tried only if no table option was given.
const Format* ChooseByContent(const Sample& sample, bool may_hold_words, Purpose purpose) {
  if (const Format* const format = Recognise(sample, {&kProto, &kJsonLines, &kJson})) return format;
  if (may_hold_words && purpose == Purpose::kMap) {
    if (const Format* const format = Recognise(sample, {&kWord2vec, &kGlove})) return format;
  }
  return may_hold_words && (purpose == Purpose::kMap || purpose == Purpose::kMapKeys) &&
                 kVocabulary.recognises(sample)
             ? &kVocabulary
             : &kCsv;
}

}  // namespace

std::string FormatNames(bool (*is_listed)(const Format&), std::string_view prefix,
                        std::string_view last_separator) {
  std::vector<std::string> names;
  for (const Format* const format : kFormats) {
    if (is_listed(*format)) names.push_back(fmt::format("{}{}", prefix, format->name));
  }
  return fmt::format("{}{}{}", fmt::join(names.begin(), names.end() - 1, ", "), last_separator,
                     names.back());
}

const Format* FindFormat(std::string_view name, bool (*is_listed)(const Format&)) {
  const auto* const found = std::find_if(kFormats.begin(), kFormats.end(), [&](const Format* each) {
    return each->name == name && is_listed(*each);
  });
  return found == kFormats.end() ? nullptr : *found;
}

absl::StatusOr<const Format*> ParseFormat(std::string_view name) {
  if (const Format* const format = FindFormat(name, IsWritable)) return format;
  return InvalidArgument("the format is {}, but needs to be {}", Quoted(name), FormatNames());
}

const Format* FormatOfExtension(std::string_view path) {
  return FindFormat(ExtensionOf(path), HasExtension);
}

bool HasDataExtension(std::string_view path) {
  const std::string extension = ExtensionOf(path);
  return FindFormat(extension, IsReadable) != nullptr || extension == "gz" || extension == "ndjson";
}

absl::StatusOr<const Format*> ChooseInputFormat(Input& input, const ReadOptions& options,
                                                Purpose purpose) {
  if ((!options.format || options.format == &kSafetensors) && IsShardedModel(input.name())) {
    return &kSafetensors;
  }
  if (input.is_folder() && (purpose == Purpose::kMap || purpose == Purpose::kTable))
    return &kParquet;
  ASSIGN_OR_RETURN(const std::string_view magic, input.Peek(3));
  if (magic == "\x1f\x8b\x08" && !input.is_gzipped()) input.Gunzip();
  std::string_view path = input.name();
  if (ExtensionOf(path) == "gz") path = path.substr(0, path.rfind('.'));
  const std::string extension = ExtensionOf(path);
  const Format* const named = FormatOfExtension(path);
  // A map's .pb file starts with a length, which could pass for any signature.
  if ((options.format ? options.format : named) == &kProto) return &kProto;

  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(kBatchBytes));
  const Sample sample = {start, SampleLines(start, start.size() < kBatchBytes)};
  const Format* const binary = Recognise(sample, {&kNpy, &kNpz, &kSafetensors, &kParquet});
  if (binary == nullptr) RETURN_IF_ERROR(CheckNotForeign(start, extension));
  if (options.format) return options.format;
  if (binary != nullptr) return binary;
  if (extension == "npz") return &kNpz;
  if (extension == "parquet" || extension == "pq") return &kParquet;
  if (named == &kJson && kJsonLines.recognises(sample)) return &kJsonLines;
  if (named != nullptr) return named;
  // Plain JSON is sometimes saved with these extensions, so the content is checked too.
  if ((extension == "jsonl" || extension == "ndjson") &&
      (!kJson.recognises(sample) || (IsOneObject(sample) && start.size() < kBatchBytes))) {
    return &kJsonLines;
  }
  return ChooseByContent(sample, !options.has_table_options(), purpose);
}

}  // namespace tensorops::cli
