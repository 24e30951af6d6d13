#pragma once

#include <absl/status/statusor.h>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// The files, pipes and terminals that the command reads and writes.
namespace tensorops::cli {

// Bytes that are read once, front to back, so that a pipe serves as well as a file. Memory grows
// only with what arrives, so a size that a file claims can be asked for unchecked.
class Input {
 public:
  // Fills the start of its argument, and gives how many bytes that was. Zero means the end.
  using Source = std::function<absl::StatusOr<size_t>(std::span<char>)>;

  // "-" is standard input, which can be opened once.
  static absl::StatusOr<Input> Open(const std::string& path);
  static Input FromBytes(std::string name, std::string_view bytes);

  // The next `count` bytes, or fewer at the end. They last until the next call.
  absl::StatusOr<std::string_view> Peek(size_t count);
  absl::StatusOr<std::string_view> Read(size_t count);
  absl::StatusOr<std::string_view> ReadRest() { return Read(SIZE_MAX); }
  // INVALID_ARGUMENT if there are fewer.
  absl::StatusOr<std::string_view> ReadExactly(size_t count);
  // Refuses at once a file that is known to have less than `count` bytes left.
  absl::Status Expect(uint64_t count) const;

  // Decompresses the rest of the input as gzip.
  void Gunzip();

  // True of a regular file, but not of a pipe or of what is being unpacked.
  bool can_seek() const { return read_at_ != nullptr; }
  // These two need can_seek(), and leave position() as it is.
  absl::Status ReadAt(uint64_t offset, std::span<char> bytes) const;
  Input Slice(uint64_t offset, uint64_t size) const;
  // An input that reads `source` and shares this one's name and progress, as for an archive's
  // member.
  Input Part(Source source, std::optional<uint64_t> size) const;

  const std::string& name() const { return name_; }
  uint64_t position() const { return position_; }
  // Known if can_seek().
  std::optional<uint64_t> size() const { return size_; }
  bool is_gzipped() const { return is_gzipped_; }
  // A folder has no bytes to read, and its name is its path.
  bool is_folder() const { return is_folder_; }
  // From 0 to 1, of the input or of the part of it that was last read. Unknown for a pipe.
  std::optional<double> fraction_read() const { return *fraction_read_; }
  // For a reader that does not go front to back.
  void SetFractionRead(double fraction) { *fraction_read_ = fraction; }

 private:
  using SourceAt = std::function<absl::StatusOr<size_t>(uint64_t offset, std::span<char>)>;

  Input() = default;
  void ReadFrom(SourceAt read_at, uint64_t size);

  std::string name_;
  // Null once everything is in the buffer.
  Source source_;
  SourceAt read_at_;
  std::string buffer_;
  size_t buffer_start_ = 0;
  size_t buffer_end_ = 0;
  uint64_t position_ = 0;
  std::optional<uint64_t> size_;
  bool is_gzipped_ = false;
  bool is_folder_ = false;
  std::shared_ptr<std::optional<double>> fraction_read_ = std::make_shared<std::optional<double>>();
};

// Refuses a compression bomb: far more bytes out of `packed` ones than a table gives.
absl::Status CheckUnpackedSize(uint64_t packed, uint64_t unpacked);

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
  // Sets the offset of the next Write. Only a regular file allows it.
  absl::Status Seek(uint64_t offset);
  bool can_seek() const { return !temporary_.empty(); }
  // The part of Commit that a full disk can fail. A run with several outputs flushes them all
  // before it commits any.
  absl::Status Flush();
  absl::Status Commit();

 private:
  explicit Output(std::string name) : name_(std::move(name)) {}

  absl::Status OpenTemporary();

  std::string name_;
  std::FILE* file_ = nullptr;
  bool is_terminal_ = false;
  // The file that Commit replaces, and the temporary file beside it. Both are empty for a stream.
  std::string target_;
  std::string temporary_;
  bool temporary_has_name_ = false;
};

}  // namespace tensorops::cli
