#pragma once

#include <memory>

#include "client/cli/io/input.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// Tensors and maps as JSON. A tensor is nested lists. A map is an object from keys to values, or a
// list of records, {"key": K, "value": V}, which {"key_type": T, "value_type": T} may precede.
namespace tensorops::cli {

absl::StatusOr<std::string> JsonText(const Tensor& tensor);
std::unique_ptr<TensorWriter> MakeJsonWriter(Output& output, const TensorSpec& spec);

absl::Status ReadJsonMap(Input& input, const MapSelection& selection, MapSink& sink);
absl::StatusOr<std::unique_ptr<MapWriter>> MakeJsonMapWriter(Output& output, const MapSpec& spec);

}  // namespace tensorops::cli
