#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>

#include <cassert>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "tensorops/dtype.h"

namespace tensorops {

// The size of each axis, outermost first. Empty for a scalar.
using Shape = absl::InlinedVector<int64_t, 4>;

// A dense, row-major, immutable array. Copies and views share the elements and keep them alive,
// so a Tensor is cheap to pass by value and safe to read from any thread.
class Tensor {
 public:
  // A DT_FLOAT vector without elements.
  Tensor() = default;

  template <typename T>
  static Tensor Scalar(T value) {
    return Copy(DTypeOf<T>(), {}, &value, 1);
  }
  template <typename T>
  static Tensor Vector(std::span<const T> values) {
    return Copy(DTypeOf<T>(), {static_cast<int64_t>(values.size())}, values.data(), values.size());
  }
  template <typename T>
  static Tensor Vector(std::initializer_list<T> values) {
    return Vector(std::span<const T>(values.begin(), values.size()));
  }

  // Shares packed little-endian elements, which `owner` keeps alive and unchanged; copies them if
  // they are misaligned or `owner` is null. INVALID_ARGUMENT if they do not fill the shape exactly,
  // if a bool is above 1, or for DT_STRING (use Vector<std::string_view> and Reshape).
  static absl::StatusOr<Tensor> FromBytes(DType dtype, Shape shape, std::string_view bytes,
                                          std::shared_ptr<const void> owner = nullptr);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  size_t rank() const { return shape_.size(); }
  // The number of elements.
  size_t size() const { return size_; }

  // The elements. T must be the type of dtype().
  template <typename T>
  std::span<const T> values() const {
    assert(DTypeOf<T>() == dtype_);
    return {static_cast<const T*>(data_.get()), size_};
  }
  // The elements' memory. For DT_STRING that is the array of views, not the text.
  std::string_view bytes() const {
    return {static_cast<const char*>(data_.get()), size_ * ElementBytes(dtype_)};
  }

  // A view with another shape. INVALID_ARGUMENT unless it has as many elements.
  absl::StatusOr<Tensor> Reshape(Shape shape) const;
  // A view of `count` rows of the first axis. The rows must exist.
  Tensor Rows(size_t first, size_t count) const;

  // Whether dtype, shape and bytes are the same: NaN equals itself, and 0.0 is not -0.0.
  friend bool operator==(const Tensor& left, const Tensor& right);

 private:
  friend class TensorBuilder;

  Tensor(DType dtype, Shape shape, size_t size, std::shared_ptr<const void> data)
      : dtype_(dtype), shape_(std::move(shape)), size_(size), data_(std::move(data)) {}

  static Tensor Copy(DType dtype, Shape shape, const void* elements, size_t size);

  DType dtype_ = DType::kFloat;
  Shape shape_ = {0};
  size_t size_ = 0;
  std::shared_ptr<const void> data_;
};

}  // namespace tensorops
