#pragma once

#include <array>
#include <string>
#include <string_view>

#include "client/formats/format.h"

// Tensors and maps in any format. A map is one file of entries, or a pair of tensors with a row for
// each entry. A reader's failures start with its input's name.
namespace tensorops::cli {

// Each is defined in a file of this folder. Messages and help list them in this order.
extern const Format kTable, kCsv, kTsv, kJson, kNpy, kProto;
inline constexpr std::array kFormats = {&kTable, &kCsv, &kTsv, &kJson, &kNpy, &kProto};

// kTable is for people. It has no extension, and is never read back.
inline bool HasExtension(const Format& format) { return &format != &kTable; }

// "csv, tsv or json", with `prefix` before each. All of them, if there is no `is_listed`.
std::string FormatNames(bool (*is_listed)(const Format&) = nullptr, std::string_view prefix = "",
                        std::string_view last_joint = " or ");

absl::StatusOr<const Format*> ParseFormat(std::string_view name);
// Null if the path has none that we know.
const Format* FormatOfExtension(std::string_view path);
// By the options, else by the input's extension, else by its first bytes, else CSV.
absl::StatusOr<const Format*> ChooseInputFormat(Input& input, const ReadOptions& options);

absl::StatusOr<Tensor> ReadTensor(Input& input, const ReadOptions& options,
                                  const Selection& selection);
absl::Status WriteTensor(Output& output, const Format& format, const Tensor& tensor);

// Even the sink's failures start with the input's name.
absl::Status ReadMap(Input& input, const ReadOptions& options, const MapSelection& selection,
                     MapSink& sink);
absl::Status ReadMapPair(Input& keys, Input& values, const ReadOptions& options,
                         const MapSelection& selection, MapSink& sink);

// INVALID_ARGUMENT if the format cannot hold this map.
Made<MapWriter> MakeMapWriter(Output& output, const Format& format, const MapInfo& info);
Made<MapWriter> MakeMapPairWriter(Output& keys, const Format& keys_format, Output& values,
                                  const Format& values_format, const MapInfo& info);

}  // namespace tensorops::cli
