#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <span>
#include <string_view>

#include "core/pipeline/value_spec.h"
#include "core/runtime/context.h"
#include "tensorops/op_types.h"

// Keras's preprocessing layers, and the two ops that join them up. docs/ops.md has their rules.
//
// Each op comes with a function that gives its output's type from what is known of its arguments,
// or INVALID_ARGUMENT if no such arguments would do. The op starts by calling it, so a pipeline is
// checked by the rules that it will run by.
namespace tensorops {

// What is known of each element of a list.
using ValueSpecAt = absl::FunctionRef<ValueSpec(size_t)>;

// The mask is `mask_value`, whatever `options` has.
absl::StatusOr<ValueSpec> HashType(const ValueSpec& input, const ValueSpec& mask_value,
                                   const HashOptions& options);
absl::StatusOr<Tensor> Hash(OpContext& context, const Tensor& input, const HashOptions& options);

absl::StatusOr<ValueSpec> CrossType(size_t inputs, ValueSpecAt input, int64_t num_bins);
absl::StatusOr<Tensor> Cross(OpContext& context, std::span<const Tensor> inputs, int64_t num_bins);

absl::StatusOr<ValueSpec> NormalizeType(const ValueSpec& input, const ValueSpec& mean,
                                        const ValueSpec& variance);
absl::StatusOr<Tensor> Normalize(OpContext& context, const Tensor& input, const Tensor& mean,
                                 const Tensor& variance);

absl::StatusOr<ValueSpec> RescaleType(const ValueSpec& input, const ValueSpec& scale,
                                      const ValueSpec& offset);
absl::StatusOr<Tensor> Rescale(OpContext& context, const Tensor& input, const Tensor& scale,
                               const Tensor& offset);

absl::StatusOr<ValueSpec> EncodeType(const ValueSpec& input, int64_t num_tokens, EncodeMode mode);
absl::StatusOr<Tensor> Encode(OpContext& context, const Tensor& input, int64_t num_tokens,
                              EncodeMode mode);

absl::StatusOr<ValueSpec> TokenizeType(const ValueSpec& input, const TokenizeOptions& options);
absl::StatusOr<Tensor> Tokenize(OpContext& context, const Tensor& input,
                                const TokenizeOptions& options);

absl::StatusOr<ValueSpec> ConcatType(size_t inputs, ValueSpecAt input, bool flatten);
absl::StatusOr<Tensor> Concat(OpContext& context, std::span<const Tensor> inputs, bool flatten);

absl::StatusOr<ValueSpec> CastType(const ValueSpec& input, DType dtype);
// A tensor that has `dtype` is given back as it is.
absl::StatusOr<Tensor> Cast(OpContext& context, const Tensor& input, DType dtype);

}  // namespace tensorops
