#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string_view>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"
#include "tensorops/v1/tensor.pb.h"

namespace tensorops::wire {

// What a typed list that is shorter than its shape means.
enum class ShortLists {
  kRefuse,
  // As TensorFlow does: the last value repeats, and no value at all means zeros.
  kPad,
};

// Turns the Tensor fields of one parsed message into tensors.
class TensorDecoder {
 public:
  // `message_owner` keeps the message alive and unchanged, so that tensors can share its bytes.
  TensorDecoder(std::shared_ptr<const void> message_owner, ShortLists short_lists,
                Budget budget = {})
      : owner_(std::move(message_owner)), short_lists_(short_lists), budget_(budget) {}

  // INVALID_ARGUMENT or TOO_LARGE, naming `field`.
  absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message) {
    return Decode(field, message, message.tensor_content());
  }
  // For a message whose `tensor_content` was read apart. The owner keeps that alive too.
  absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message,
                                std::string_view content);

  // For whatever else is decoded from the same message.
  Budget& budget() { return budget_; }
  const std::shared_ptr<const void>& message_owner() const { return owner_; }

 private:
  template <typename T>
  absl::StatusOr<Tensor> DecodeList(std::string_view field, const v1::Tensor& message,
                                    const Shape& shape, size_t size);
  absl::StatusOr<Tensor> UnpackStrings(std::string_view content, Shape shape, size_t size);

  std::shared_ptr<const void> owner_;
  ShortLists short_lists_;
  Budget budget_;
};

// A shape from a list of sizes, which are not checked yet. INVALID_ARGUMENT if there are too many.
absl::StatusOr<Shape> DecodeSizes(const google::protobuf::RepeatedField<int64_t>& sizes);

// INVALID_ARGUMENT, naming `field`, unless `number` is one of the 16 dtypes.
absl::StatusOr<DType> DecodeDType(std::string_view field, int number);
// As DecodeDType, but DT_INVALID means that none was given.
absl::StatusOr<std::optional<DType>> DecodeOptionalDType(std::string_view field, int number);

}  // namespace tensorops::wire
