#pragma once

#include <memory>

#include "client/cli/io/format.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// Tensors and maps as CSV or TSV. Each row of the table is a row of the tensor, or an entry.
namespace tensorops::cli {

// One column gives a vector, and several a matrix.
absl::StatusOr<std::unique_ptr<TensorReader>> MakeCsvReader(Input& input, ReadOptions options,
                                                            const Selection& selection);
absl::StatusOr<std::unique_ptr<TensorWriter>> MakeCsvWriter(Output& output, char delimiter,
                                                            const TensorSpec& spec);

// By default the key is the column named "key", else the first, and the value is the others.
absl::Status ReadCsvMap(Input& input, ReadOptions options, const MapSelection& selection,
                        MapSink& sink);
absl::StatusOr<std::unique_ptr<MapWriter>> MakeCsvMapWriter(Output& output, char delimiter,
                                                            const MapSpec& spec);

}  // namespace tensorops::cli
