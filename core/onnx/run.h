#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "core/onnx/model.h"

namespace tensorops::onnx {

// Model::Run, with all memory charged to the context's budget.
absl::StatusOr<std::vector<Tensor>> RunModel(OpContext& context, const Model& model,
                                             const Signature& signature,
                                             std::span<const Tensor> inputs);

// Into how many pieces independent rows are best split for this many threads. It is 1 unless the
// inputs that are not shared have the same rows and are enough work, and depends only on sizes.
size_t CountPieces(const Model& model, const Signature& signature, std::span<const Tensor> inputs,
                   size_t threads);

// As RunModel, for a model whose rows are independent, on `pieces` ranges of them side by side.
// That number must come from CountPieces. INVALID_ARGUMENT if an output has another number of rows.
absl::StatusOr<std::vector<Tensor>> RunModelInPieces(OpContext& context, const Model& model,
                                                     const Signature& signature,
                                                     std::span<const Tensor> inputs, size_t pieces);

// A model's first runs are on made-up inputs, of this many kinds.
constexpr size_t kWarmUpRuns = 3;

// One of those runs, for all outputs. A sound model too may refuse the inputs.
absl::Status WarmUp(OpContext& context, const Model& model, size_t run);

}  // namespace tensorops::onnx
