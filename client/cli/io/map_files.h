#pragma once

#include <memory>

#include "client/cli/io/format.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// Maps in any format: one file of entries, or a pair of tensors with a row for each entry.
namespace tensorops::cli {

// Failures start with the input's name, even the sink's.
absl::Status ReadMap(Input& input, ReadOptions options, const MapSelection& selection,
                     MapSink& sink);
absl::Status ReadMapPair(Input& keys, Input& values, const ReadOptions& options,
                         const MapSelection& selection, MapSink& sink);

// INVALID_ARGUMENT if the format cannot hold this map. Only kProto and kTable take an untyped one.
absl::StatusOr<std::unique_ptr<MapWriter>> MakeMapWriter(Output& output, Format format,
                                                         const MapInfo& info);
absl::StatusOr<std::unique_ptr<MapWriter>> MakeMapPairWriter(Output& keys, Format keys_format,
                                                             Output& values, Format values_format,
                                                             const MapInfo& info);

}  // namespace tensorops::cli
