#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace tensorops::cli {

// Bytes that are read once, front to back, so that a pipe serves as well as a file. Memory grows
// only with what arrives, so a size that a file claims can be asked for unchecked.
class Input {
 public:
  // "-" is standard input, which can be opened once.
  static absl::StatusOr<Input> Open(const std::string& path);
  static Input FromBytes(std::string name, std::string_view bytes);

  // The next `count` bytes, or fewer at the end. They last until the next call.
  absl::StatusOr<std::string_view> Peek(size_t count);
  absl::StatusOr<std::string_view> Read(size_t count);
  absl::StatusOr<std::string_view> ReadRest() { return Read(SIZE_MAX); }
  // INVALID_ARGUMENT if there are fewer.
  absl::StatusOr<std::string_view> ReadExactly(size_t count);

  const std::string& name() const { return name_; }
  // From 0 to 1. Unknown for a pipe.
  std::optional<double> fraction_read() const;

 private:
  Input() = default;

  std::string name_;
  // Null once everything is in the buffer.
  std::shared_ptr<std::FILE> file_;
  std::string buffer_;
  size_t buffer_start_ = 0;
  uint64_t position_ = 0;
  uint64_t size_ = 0;
};

// The failure that errno holds, as "cannot ACTION PATH: CAUSE".
absl::Status FileError(std::string_view action, std::string_view path);

}  // namespace tensorops::cli
