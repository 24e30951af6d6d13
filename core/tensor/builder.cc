#include "core/tensor/builder.h"

#include <utility>

#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops {

absl::StatusOr<TensorBuilder> TensorBuilder::Create(std::string_view field, DType dtype,
                                                    Shape shape, Budget& budget,
                                                    const OutputBuffer* buffer) {
  const absl::StatusOr<size_t> size = CountElements(shape);
  if (!size.ok()) return WithContext(field, size.status());
  RETURN_IF_ERROR(budget.Charge(field, *size, ElementBytes(dtype)));
  if (buffer != nullptr) {
    if (auto memory = buffer->memory.Allocate(buffer->output, *size * ElementBytes(dtype))) {
      return TensorBuilder(dtype, std::move(shape), *size, std::move(memory));
    }
  }
  return TensorBuilder(dtype, std::move(shape), *size);
}

TensorBuilder::TensorBuilder(DType dtype, Shape shape, size_t size)
    : TensorBuilder(dtype, std::move(shape), size, AllocateBuffer(size * ElementBytes(dtype))) {}

TensorBuilder::TensorBuilder(DType dtype, Shape shape, size_t size, std::shared_ptr<char> buffer)
    : dtype_(dtype), shape_(std::move(shape)), size_(size), buffer_(std::move(buffer)) {}

Tensor TensorBuilder::Finish() && { return {dtype_, std::move(shape_), size_, std::move(buffer_)}; }

Tensor TensorBuilder::Finish(std::shared_ptr<const void> text) && {
  const auto both = std::make_shared<std::pair<std::shared_ptr<char>, std::shared_ptr<const void>>>(
      std::move(buffer_), std::move(text));
  return {dtype_, std::move(shape_), size_, {both, both->first.get()}};
}

size_t TextBytes(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString) return 0;
  size_t total = 0;
  for (const std::string_view text : tensor.values<std::string_view>()) total += text.size();
  return total;
}

}  // namespace tensorops
