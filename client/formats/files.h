#pragma once

#include <array>
#include <string>
#include <string_view>

#include "client/formats/format.h"

// Tensors and maps in any format. A map is one file of entries, or a pair of tensors with a row for
// each entry. A reader's failures start with its input's name.
namespace tensorops::cli {

// Each format is defined in a file of this folder. Messages and help list them in this order.
extern const Format kTable, kCsv, kTsv, kJson, kJsonLines, kNpy, kNpz, kSafetensors, kWord2vec,
    kGlove, kVocabulary, kProto, kParquet;
inline constexpr std::array kFormats = {
    &kTable,       &kCsv,      &kTsv,   &kJson,       &kJsonLines, &kNpy,    &kNpz,
    &kSafetensors, &kWord2vec, &kGlove, &kVocabulary, &kProto,     &kParquet};

inline bool IsReadable(const Format& format) {
  return format.read_tensor || format.read_map || format.open_archive;
}
inline bool IsWritable(const Format& format) { return format.write_tensor != nullptr; }
// Whether an output's extension can select the format. kTable is for people, and is never read
// back.
inline bool HasExtension(const Format& format) { return IsWritable(format) && &format != &kTable; }

// "csv, tsv or json", with `prefix` before each.
std::string FormatNames(bool (*is_listed)(const Format&) = IsWritable, std::string_view prefix = "",
                        std::string_view last_separator = " or ");

// Null unless one of the listed formats has this name.
const Format* FindFormat(std::string_view name, bool (*is_listed)(const Format&));
// Looks up an output format by name.
absl::StatusOr<const Format*> ParseFormat(std::string_view name);
// Null unless the path ends as a format that HasExtension.
const Format* FormatOfExtension(std::string_view path);
// Whether the path ends as files that the command reads usually do.
bool HasDataExtension(std::string_view path);

// What a file is read as. Word vectors are detected only for maps, and vocabularies not for
// tensors or tables. A folder is Parquet only as a map or a table.
enum class Purpose { kTensor, kMapKeys, kMap, kTable };

// Takes the format from the options, else from the input's extension and first bytes, else CSV. It
// unwraps gzip, and refuses by name a well-known format that is not supported.
absl::StatusOr<const Format*> ChooseInputFormat(Input& input, const ReadOptions& options,
                                                Purpose purpose = Purpose::kTensor);

absl::StatusOr<Tensor> ReadTensor(Input& input, const ReadOptions& options,
                                  const Selection& selection);
absl::Status WriteTensor(Output& output, const Format& format, const Tensor& tensor);

// Every failure starts with the input's name, including those that `sink` returns.
absl::Status ReadMap(Input& input, const ReadOptions& options, const MapSelection& selection,
                     MapSink& sink);
// If `keys` or `values` is null, the row numbers from 0 are used for it.
absl::Status ReadMapPair(Input* keys, Input* values, const ReadOptions& options,
                         const MapSelection& selection, MapSink& sink);

// INVALID_ARGUMENT if the format cannot hold this map.
StatusOrPtr<MapWriter> MakeMapWriter(Output& output, const Format& format, const MapInfo& info);
StatusOrPtr<MapWriter> MakeMapPairWriter(Output& keys, const Format& keys_format, Output& values,
                                         const Format& values_format, const MapInfo& info);

}  // namespace tensorops::cli
