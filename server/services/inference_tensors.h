#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

#include "inference/inference.pb.h"
#include "server/services/inference_regions.h"
#include "wire/message_writer.h"
#include "wire/tensor_decoder.h"

// Tensors as the Open Inference Protocol carries them.
namespace tensorops::server {

// For estimates of work: what the input claims to be, before it is checked.
ValueSpec SpecOf(const inference::ModelInferRequest::InferInputTensor& input);

// `raw` is the input's raw contents, or null if it has none. The tensor may share those or the
// decoder's message, and is charged to its budget.
absl::StatusOr<Tensor> DecodeInferInput(const inference::ModelInferRequest::InferInputTensor& input,
                                        const PrivateCopy* raw, wire::TensorDecoder& decoder);

// Adds an output, and its raw contents, to a ModelInferResponse. If `buffer` has a region, the
// contents go there instead, unless they lie there already.
absl::Status EncodeInferOutput(const std::string& name, const Tensor& tensor,
                               const RegionPart& buffer, wire::MessageWriter& reply,
                               Budget& budget);

}  // namespace tensorops::server
