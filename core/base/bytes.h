#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

namespace tensorops {

static_assert(std::endian::native == std::endian::little,
              "The wire and disk formats are little-endian, and are used in place.");

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr size_t kCacheLineBytes = 64;

constexpr size_t DivideRoundingUp(size_t value, size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr size_t RoundUp(size_t value, size_t multiple) {
  return DivideRoundingUp(value, multiple) * multiple;
}

template <typename T>
T LoadUnaligned(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <typename T>
void AppendRaw(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Takes values off the front of a byte string. Reading past the end gives zeros or nothing and
// clears ok(), so a decoder needs only one check, after its last read.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view Take(size_t count) {
    if (count > rest_.size()) {
      ok_ = false;
      return {};
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <typename T>
  T Read() {
    const std::string_view bytes = Take(sizeof(T));
    return bytes.empty() ? T{} : LoadUnaligned<T>(bytes.data());
  }

  bool ok() const { return ok_; }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace tensorops
