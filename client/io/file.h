#pragma once

#include <absl/status/statusor.h>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

// The files, pipes and terminals that the command reads and writes.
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

// Where a result goes. A regular file appears whole at Commit or not at all, and until then any
// file of that name is left as it was. Standard output, pipes and devices are written as they go.
class Output {
 public:
  // "-" is standard output.
  static absl::StatusOr<std::unique_ptr<Output>> Open(const std::string& path);

  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output();

  bool is_terminal() const { return is_terminal_; }
  bool SharesTargetWith(const Output& other) const {
    return target_.empty() ? name_ == other.name_ : target_ == other.target_;
  }

  // On a terminal, control characters are shown as escapes.
  absl::Status Write(std::string_view bytes);
  // The part of Commit that a full disk can fail. A run with several outputs flushes them all
  // before it commits any.
  absl::Status Flush();
  absl::Status Commit();

 private:
  explicit Output(std::string name) : name_(std::move(name)) {}

  absl::Status OpenDraft();

  std::string name_;
  std::FILE* file_ = nullptr;
  bool is_terminal_ = false;
  // The file that Commit replaces, and the draft's name beside it. Empty if written as it goes.
  std::string target_;
  std::string draft_;
  bool draft_has_name_ = false;
};

}  // namespace tensorops::cli
