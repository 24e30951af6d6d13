#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "core/base/bytes.h"
#include "core/offload/device.h"

namespace tensorops::offload {

// Shares out one allocation, which it never reads or writes. Not thread-safe.
class Arena {
 public:
  Arena() = default;
  Arena(std::shared_ptr<char> memory, size_t size) : memory_(std::move(memory)), size_(size) {}

  // The first free range of `size` bytes, aligned to kDeviceAlignment. Empty if there is none.
  std::span<char> Take(size_t size) {
    char* start = memory_.get();
    for (const auto& [taken, taken_size] : taken_) {
      if (static_cast<size_t>(taken - start) >= size) break;
      start = taken + RoundUp(taken_size, kDeviceAlignment);
    }
    if (size == 0 || static_cast<size_t>(start - memory_.get()) + size > size_) return {};
    taken_.emplace(start, size);
    return {start, size};
  }

  // Takes any result of Take.
  void Return(std::span<char> range) { taken_.erase(range.data()); }

 private:
  std::shared_ptr<char> memory_;
  size_t size_ = 0;
  std::map<char*, size_t> taken_;
};

}  // namespace tensorops::offload
