#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"

namespace tensorops {

// A tensor under construction: uninitialised elements that the caller fills and then freezes.
class TensorBuilder {
 public:
  // Checks the shape and charges `budget` before it allocates. Errors name `field`.
  static absl::StatusOr<TensorBuilder> Create(std::string_view field, DType dtype, Shape shape,
                                              Budget& budget);

  // For a shape that is known to be valid and to have `size` elements.
  TensorBuilder(DType dtype, Shape shape, size_t size);

  size_t size() const { return size_; }
  char* data() { return buffer_.get(); }
  template <typename T>
  std::span<T> values() {
    assert(DTypeOf<T>() == dtype_);
    return {reinterpret_cast<T*>(buffer_.get()), size_};
  }

  Tensor Finish() &&;
  // For DT_STRING: `text` keeps alive what the elements point to.
  Tensor Finish(std::shared_ptr<const void> text) &&;

 private:
  DType dtype_;
  Shape shape_;
  size_t size_;
  std::shared_ptr<char> buffer_;
};

// The bytes of all the strings in a DT_STRING tensor, else zero.
size_t TextBytes(const Tensor& tensor);

}  // namespace tensorops
