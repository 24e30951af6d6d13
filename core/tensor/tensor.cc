#include "tensorops/tensor.h"

#include <algorithm>

#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops {
namespace {

absl::Status CheckBools(std::string_view bytes) {
  const auto* const bad = std::find_if(bytes.begin(), bytes.end(),
                                       [](char byte) { return static_cast<uint8_t>(byte) > 1; });
  if (bad == bytes.end()) return absl::OkStatus();
  return InvalidArgument("element {} is the byte {}, but DT_BOOL needs 0 or 1", bad - bytes.begin(),
                         static_cast<uint8_t>(*bad));
}

bool IsAligned(const void* data, DType dtype) {
  const size_t alignment = VisitDType(dtype, []<typename T>(T) { return alignof(T); });
  return reinterpret_cast<uintptr_t>(data) % alignment == 0;
}

}  // namespace

Tensor Tensor::Copy(DType dtype, Shape shape, const void* elements, size_t size) {
  TensorBuilder builder(dtype, std::move(shape), size);
  if (dtype != DType::kString) {
    std::copy_n(static_cast<const char*>(elements), size * ElementBytes(dtype), builder.data());
    return std::move(builder).Finish();
  }
  const std::span strings(static_cast<const std::string_view*>(elements), size);
  size_t text_bytes = 0;
  for (const std::string_view string : strings) text_bytes += string.size();
  const std::shared_ptr<char> text = AllocateBuffer(text_bytes);
  char* next = text.get();
  for (size_t i = 0; i < size; ++i) {
    builder.values<std::string_view>()[i] = {next, strings[i].size()};
    next = std::copy(strings[i].begin(), strings[i].end(), next);
  }
  return std::move(builder).Finish(text);
}

absl::StatusOr<Tensor> Tensor::FromBytes(DType dtype, Shape shape, std::string_view bytes,
                                         std::shared_ptr<const void> owner) {
  if (dtype == DType::kString) return InvalidArgument("DT_STRING has no packed form");
  ASSIGN_OR_RETURN(const size_t size, CountElements(shape));
  const size_t element_bytes = ElementBytes(dtype);
  if (bytes.size() % element_bytes != 0 || bytes.size() / element_bytes != size) {
    return InvalidArgument("got {} bytes, but {} needs {} elements of {} bytes", bytes.size(),
                           TypeText(dtype, shape), size, element_bytes);
  }
  if (dtype == DType::kBool) RETURN_IF_ERROR(CheckBools(bytes));
  if (owner == nullptr || !IsAligned(bytes.data(), dtype)) {
    return Copy(dtype, std::move(shape), bytes.data(), size);
  }
  return Tensor(dtype, std::move(shape), size, {std::move(owner), bytes.data()});
}

absl::StatusOr<Tensor> Tensor::Reshape(Shape shape) const {
  ASSIGN_OR_RETURN(const size_t size, CountElements(shape));
  if (size != size_) {
    return InvalidArgument("shape {} needs {} elements, but there are {}", ShapeText(shape), size,
                           size_);
  }
  return Tensor(dtype_, std::move(shape), size, data_);
}

Tensor Tensor::Rows(size_t first, size_t count) const {
  assert(rank() > 0 && first + count <= static_cast<size_t>(shape_[0]));
  const size_t row_size = size_ == 0 ? 0 : size_ / static_cast<size_t>(shape_[0]);
  Shape shape = shape_;
  shape[0] = static_cast<int64_t>(count);
  const char* const start = bytes().data() + first * row_size * ElementBytes(dtype_);
  return {dtype_, std::move(shape), count * row_size, {data_, start}};
}

bool operator==(const Tensor& left, const Tensor& right) {
  if (left.dtype() != right.dtype() || left.shape() != right.shape()) return false;
  if (left.dtype() != DType::kString) return left.bytes() == right.bytes();
  const auto strings = left.values<std::string_view>();
  return std::equal(strings.begin(), strings.end(), right.values<std::string_view>().begin());
}

}  // namespace tensorops
