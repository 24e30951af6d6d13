#pragma once

#include <memory>

#include "client/cli/io/input.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// The two kinds of .pb file. A tensor is one serialized TensorProto. A map is the messages of its
// ExportMap stream, each after its length as a varint, which holds any map exactly.
namespace tensorops::cli {

absl::StatusOr<Tensor> ReadProtoTensor(Input& input, const TypeChoice& choice);
absl::StatusOr<std::unique_ptr<TensorWriter>> MakeProtoWriter(Output& output,
                                                              const TensorSpec& spec);

// INVALID_ARGUMENT if the file is cut short, even between messages.
absl::Status ReadProtoMap(Input& input, const MapSelection& selection, MapSink& sink);
absl::StatusOr<std::unique_ptr<MapWriter>> MakeProtoMapWriter(Output& output, const MapInfo& info);

}  // namespace tensorops::cli
