#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <variant>

namespace tensorops {

// An immutable byte string that is cheap to copy: a short one lies inline, a long one is shared.
class Blob {
 public:
  Blob() = default;
  explicit Blob(std::string_view bytes) {
    if (bytes.size() <= kInlineBytes) {
      Inline& cell = bytes_.emplace<Inline>();
      cell.size = static_cast<uint8_t>(bytes.size());
      std::copy(bytes.begin(), bytes.end(), cell.data.begin());
    } else {
      auto data = std::make_shared_for_overwrite<char[]>(bytes.size());
      std::copy(bytes.begin(), bytes.end(), data.get());
      bytes_ = Shared{std::move(data), bytes.size()};
    }
  }

  // Valid while this object stays where it is, unchanged.
  std::string_view view() const {
    if (const auto* cell = std::get_if<Inline>(&bytes_)) return {cell->data.data(), cell->size};
    const auto* shared = std::get_if<Shared>(&bytes_);
    return {shared->data.get(), shared->size};
  }

  // The blob must have at least `bytes` bytes.
  void RemoveSuffix(size_t bytes) {
    if (auto* cell = std::get_if<Inline>(&bytes_)) {
      cell->size = static_cast<uint8_t>(cell->size - bytes);
    } else {
      std::get_if<Shared>(&bytes_)->size -= bytes;
    }
  }

  // What a blob of `size` bytes takes beyond sizeof(Blob), with the allocator's share.
  static size_t HeapBytes(size_t size) { return size <= kInlineBytes ? 0 : size + 48; }

 private:
  static constexpr size_t kInlineBytes = 23;

  struct Inline {
    std::array<char, kInlineBytes> data;
    uint8_t size;
  };
  struct Shared {
    std::shared_ptr<const char[]> data;
    size_t size;
  };

  std::variant<Inline, Shared> bytes_ = Inline{};
};

}  // namespace tensorops
