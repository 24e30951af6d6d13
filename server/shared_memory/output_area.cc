#include "server/shared_memory/output_area.h"

#include <algorithm>
#include <utility>

namespace tensorops::server {
namespace {

constexpr size_t kOutputAlignment = 64;

size_t InWholeLines(size_t bytes) {
  return DivideRoundingUp(bytes, kOutputAlignment) * kOutputAlignment;
}

}  // namespace

OutputArea::OutputArea(std::shared_ptr<Region> region, size_t offset, size_t outputs)
    : region_(std::move(region)),
      start_(InWholeLines(region_->description().offset + offset) - region_->description().offset),
      reserved_(region_->output_offsets()) {
  if (reserved_.size() != outputs + 1 || reserved_.front() != start_) reserved_.clear();
  next_ = reserved_.empty() ? start_ : reserved_.back();
}

std::shared_ptr<char> OutputArea::Allocate(size_t output, size_t bytes) {
  const std::span<char> memory = region_->bytes();
  if (!reserved_.empty() && bytes <= reserved_[output + 1] - reserved_[output]) {
    return {region_, memory.data() + reserved_[output]};
  }
  size_t offset = next_;
  do {
    if (offset > memory.size() || bytes > memory.size() - offset) return nullptr;
  } while (!next_.compare_exchange_weak(offset, offset + InWholeLines(bytes)));
  return {region_, memory.data() + offset};
}

std::optional<size_t> OutputArea::Store(size_t output, const Tensor& tensor) {
  if (tensor.dtype() == DType::kString) return std::nullopt;
  const std::string_view bytes = tensor.bytes();
  const std::span<char> memory = region_->bytes();
  const size_t offset =
      reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(memory.data());
  if (offset < memory.size()) return offset;
  const std::shared_ptr<char> buffer = Allocate(output, bytes.size());
  if (buffer == nullptr) return std::nullopt;
  std::copy(bytes.begin(), bytes.end(), buffer.get());
  return static_cast<size_t>(buffer.get() - memory.data());
}

void OutputArea::Remember(std::span<const Tensor> outputs) const {
  std::vector<size_t> offsets = {start_};
  offsets.reserve(outputs.size() + 1);
  for (const Tensor& output : outputs) {
    const size_t bytes = output.dtype() == DType::kString ? 0 : output.bytes().size();
    offsets.push_back(offsets.back() + InWholeLines(bytes));
  }
  if (offsets.back() > region_->bytes().size()) offsets.clear();
  if (offsets != reserved_) region_->set_output_offsets(std::move(offsets));
}

}  // namespace tensorops::server
