#pragma once

#include <memory>

#include "client/cli/io/format.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// Tensors in any format. Readers and writers refer to their Input or Output, which must outlive
// them. A reader's failures start with its input's name.
namespace tensorops::cli {

absl::StatusOr<std::unique_ptr<TensorReader>> MakeTensorReader(Input& input, ReadOptions options,
                                                               const Selection& selection);
absl::StatusOr<Tensor> ReadTensor(Input& input, const ReadOptions& options,
                                  const Selection& selection);

absl::StatusOr<std::unique_ptr<TensorWriter>> MakeTensorWriter(Output& output, Format format,
                                                               const TensorSpec& spec);
absl::Status WriteTensor(Output& output, Format format, const Tensor& tensor);

}  // namespace tensorops::cli
