#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string_view>

#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/runtime/budget.h"

namespace tensorops {

// Uninitialised working memory for the length of a call.
template <typename T>
class Scratch {
 public:
  // Charges `budget` before it allocates. Errors name `field`.
  static absl::StatusOr<Scratch> Create(std::string_view field, size_t size, Budget& budget) {
    RETURN_IF_ERROR(budget.Charge(field, size, sizeof(T)));
    return Scratch(size);
  }

  std::span<T> values() { return {reinterpret_cast<T*>(buffer_.get()), size_}; }
  std::span<char> bytes() { return {buffer_.get(), size_ * sizeof(T)}; }

 private:
  explicit Scratch(size_t size) : size_(size), buffer_(AllocateBuffer(size * sizeof(T))) {}

  size_t size_;
  std::shared_ptr<char> buffer_;
};

}  // namespace tensorops
