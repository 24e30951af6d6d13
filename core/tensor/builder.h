#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"

namespace tensorops {

// Memory where a caller wants results to end up, which saves copying them there. Another process
// may write to it, so it is only for numbers that decide nothing. Thread-safe.
class OutputMemory {
 public:
  virtual ~OutputMemory() = default;
  // Aligned for any dtype. Null to have that output allocated as usual.
  virtual std::shared_ptr<char> Allocate(size_t output, size_t bytes) = 0;
};

struct OutputBuffer {
  OutputMemory& memory;
  size_t output;
};

// A tensor under construction: uninitialised elements that the caller fills and then freezes.
class TensorBuilder {
 public:
  // Checks the shape and charges `budget` before it allocates. Errors name `field`. The elements
  // lie in `buffer`, if that is given and large enough.
  static absl::StatusOr<TensorBuilder> Create(std::string_view field, DType dtype, Shape shape,
                                              Budget& budget, const OutputBuffer* buffer = nullptr);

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
  TensorBuilder(DType dtype, Shape shape, size_t size, std::shared_ptr<char> buffer);

  DType dtype_;
  Shape shape_;
  size_t size_;
  std::shared_ptr<char> buffer_;
};

// The bytes of all the strings in a DT_STRING tensor, else zero.
size_t TextBytes(const Tensor& tensor);

}  // namespace tensorops
