#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string_view>

#include "core/base/bytes.h"
#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/runtime/context.h"

namespace tensorops {

// How much memory one thread moves between checks for cancellation: enough to be worth waking it.
constexpr size_t kBytesPerPiece = 512 * kKiB;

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

// Copies on several threads if there is enough to share. Fails if the call is cancelled.
inline absl::Status CopyBytes(const OpContext& context, std::string_view from, char* to) {
  if (from.size() <= kBytesPerPiece) {
    from.copy(to, from.size());
    return absl::OkStatus();
  }
  return context.ForRanges(from.size(), kBytesPerPiece, [&](size_t begin, size_t end) {
    from.copy(to + begin, end - begin, begin);
  });
}

}  // namespace tensorops
