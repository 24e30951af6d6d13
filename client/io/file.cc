#include "client/io/file.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>
#include <utility>
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {

namespace {

constexpr size_t kSmallestRead = 64 * kKiB;
constexpr size_t kLargestRead = kMiB;

absl::StatusOr<size_t> CountOrError(ssize_t count) {
  if (count < 0) return FileError("read", "it");
  return static_cast<size_t>(count);
}

// Takes several streams in a row, as `cat a.gz b.gz` and parallel compressors make them. Zeros may
// follow each, since tape and block writers pad a file with them.
class Gunzipper {
 public:
  explicit Gunzipper(Input packed) : packed_(std::move(packed)) {
    constexpr int kGzipWrapper = 16;
    if (inflateInit2(&stream_, kGzipWrapper + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Gunzipper(const Gunzipper&) = delete;
  ~Gunzipper() { inflateEnd(&stream_); }

  absl::StatusOr<size_t> Fill(std::span<char> bytes) {
    stream_.next_out = reinterpret_cast<Bytef*>(bytes.data());
    stream_.avail_out = static_cast<uInt>(bytes.size());
    while (stream_.avail_out == bytes.size()) {
      ASSIGN_OR_RETURN(const std::string_view block, packed_.Peek(kSmallestRead));
      if (block.empty() && between_streams_) return 0;
      if (between_streams_ && block[0] == '\0') {
        RETURN_IF_ERROR(
            packed_.Read(std::min(block.find_first_not_of('\0'), block.size())).status());
        continue;
      }
      stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(block.data()));
      stream_.avail_in = static_cast<uInt>(block.size());
      const int result = inflate(&stream_, Z_NO_FLUSH);
      if (result == Z_BUF_ERROR) return InvalidArgument("its gzip stream is cut short");
      if (result != Z_OK && result != Z_STREAM_END) {
        return InvalidArgument("its gzip stream is damaged: {}",
                               stream_.msg != nullptr ? stream_.msg : zError(result));
      }
      RETURN_IF_ERROR(packed_.Read(block.size() - stream_.avail_in).status());
      between_streams_ = result == Z_STREAM_END;
      if (between_streams_) inflateReset(&stream_);
    }
    const size_t count = bytes.size() - stream_.avail_out;
    unpacked_bytes_ += count;
    RETURN_IF_ERROR(CheckUnpackedSize(packed_.position(), unpacked_bytes_));
    return count;
  }

 private:
  Input packed_;
  z_stream stream_ = {};
  bool between_streams_ = false;
  uint64_t unpacked_bytes_ = 0;
};

}  // namespace

absl::StatusOr<Input> Input::Open(const std::string& path) {
  Input input;
  std::shared_ptr<std::FILE> file;
  if (path == "-") {
    static bool taken = false;
    if (std::exchange(taken, true)) return InvalidArgument("only one input can be \"-\"");
    input.name_ = "standard input";
    file.reset(stdin, [](std::FILE*) {});
  } else {
    std::FILE* const opened = std::fopen(path.c_str(), "rbe");
    if (opened == nullptr) return FileError("open", path);
    input.name_ = path;
    file.reset(opened, [](std::FILE* each) { std::fclose(each); });
  }
  struct stat status = {};
  // A script may have read the start of standard input, and a file in /proc shows no size.
  if (fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0 &&
      lseek(fileno(file.get()), 0, SEEK_CUR) == 0) {
    input.ReadFrom(
        [file](uint64_t offset, std::span<char> bytes) {
          return CountOrError(
              pread(fileno(file.get()), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
        },
        static_cast<uint64_t>(status.st_size));
  }
  input.is_folder_ = path != "-" && S_ISDIR(status.st_mode);
  input.source_ = [file](std::span<char> bytes) {
    return CountOrError(TEMP_FAILURE_RETRY(read(fileno(file.get()), bytes.data(), bytes.size())));
  };
  return input;
}

Input Input::FromBytes(std::string name, std::string_view bytes) {
  Input input;
  input.name_ = std::move(name);
  input.ReadFrom(
      [copy = std::make_shared<std::string>(bytes)](uint64_t offset, std::span<char> wanted) {
        return copy->copy(wanted.data(), wanted.size(), std::min<uint64_t>(offset, copy->size()));
      },
      bytes.size());
  return input;
}

void Input::ReadFrom(SourceAt read_at, uint64_t size) {
  read_at_ = std::move(read_at);
  size_ = size;
  source_ = [read_at = read_at_, offset = uint64_t{0}](std::span<char> bytes) mutable {
    const absl::StatusOr<size_t> count = read_at(offset, bytes);
    offset += count.value_or(0);
    return count;
  };
}

absl::StatusOr<std::string_view> Input::Peek(size_t count) {
  while (source_ && buffer_end_ - buffer_start_ < count) {
    if (buffer_start_ != 0) {
      std::memmove(buffer_.data(), buffer_.data() + buffer_start_, buffer_end_ - buffer_start_);
      buffer_end_ -= std::exchange(buffer_start_, 0);
    }
    size_t wanted = std::clamp(count - buffer_end_, kSmallestRead, kLargestRead);
    if (size_) wanted = std::min(wanted, *size_ + 1);
    buffer_.resize(std::max(buffer_.size(), buffer_end_ + wanted));
    ASSIGN_OR_RETURN(const size_t given, source_({buffer_.data() + buffer_end_, wanted}));
    buffer_end_ += given;
    if (given == 0) source_ = nullptr;
  }
  return std::string_view(buffer_.data() + buffer_start_,
                          std::min(count, buffer_end_ - buffer_start_));
}

absl::StatusOr<std::string_view> Input::Read(size_t count) {
  ASSIGN_OR_RETURN(const std::string_view bytes, Peek(count));
  buffer_start_ += bytes.size();
  position_ += bytes.size();
  if (size_ > 0u) *fraction_read_ = static_cast<double>(position_) / static_cast<double>(*size_);
  return bytes;
}

absl::StatusOr<std::string_view> Input::ReadExactly(size_t count) {
  RETURN_IF_ERROR(Expect(count));
  ASSIGN_OR_RETURN(const std::string_view bytes, Read(count));
  if (bytes.size() != count) return InvalidArgument("it is cut short after {} bytes", position_);
  return bytes;
}

absl::Status Input::Expect(uint64_t count) const {
  if (!size_ || position_ > *size_ || count <= *size_ - position_) return absl::OkStatus();
  return InvalidArgument("it is cut short after {} bytes, and needs at least {} more", *size_,
                         count - (*size_ - position_));
}

void Input::Gunzip() {
  Input unpacked = Part(nullptr, std::nullopt);
  unpacked.is_gzipped_ = true;
  unpacked.source_ =
      std::bind_front(&Gunzipper::Fill, std::make_shared<Gunzipper>(std::move(*this)));
  *this = std::move(unpacked);
}

absl::Status Input::ReadAt(uint64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    ASSIGN_OR_RETURN(const size_t count, read_at_(offset, bytes));
    if (count == 0) return InvalidArgument("it is cut short after {} bytes", offset);
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

Input Input::Slice(uint64_t offset, uint64_t size) const {
  Input slice = Part(nullptr, size);
  slice.ReadFrom(
      [whole = read_at_, offset, size](uint64_t at, std::span<char> bytes) {
        return whole(offset + at, bytes.first(std::min(bytes.size(), size - std::min(at, size))));
      },
      size);
  return slice;
}

Input Input::Part(Source source, std::optional<uint64_t> size) const {
  Input part;
  part.name_ = name_;
  part.source_ = std::move(source);
  part.size_ = size;
  part.fraction_read_ = fraction_read_;
  return part;
}

absl::Status CheckUnpackedSize(uint64_t packed, uint64_t unpacked) {
  // Deflate reaches about 1000 on a run of one byte. Tables stay under 20, unless they are zeros.
  constexpr uint64_t kLargestRatio = 200;
  constexpr uint64_t kAlwaysAllowed = 16 * kMiB;
  if (unpacked <= kAlwaysAllowed || unpacked / kLargestRatio <= packed) return absl::OkStatus();
  return InvalidArgument(
      "it unpacks to over {} times its size, as a compression bomb does; if it is sound, unpack it "
      "first",
      kLargestRatio);
}

absl::Status FileError(std::string_view action, std::string_view path) {
  return InvalidArgument("cannot {} {}: {}", action, path, std::strerror(errno));
}

absl::StatusOr<std::unique_ptr<Output>> Output::Open(const std::string& path) {
  const bool is_stdout = path == "-" || path == "/dev/stdout";
  std::unique_ptr<Output> output(new Output(is_stdout ? "standard output" : path));
  struct stat status = {};
  if (is_stdout) {
    output->file_ = stdout;
  } else if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    output->file_ = std::fopen(path.c_str(), "wbe");
  } else {
    RETURN_IF_ERROR(output->OpenTemporary());
  }
  if (output->file_ == nullptr) return FileError("write", path);
  output->is_terminal_ = isatty(fileno(output->file_)) == 1;
  return output;
}

absl::Status Output::OpenTemporary() {
  // Resolving links keeps them intact, and puts the temporary file on the target's file system.
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(name_, error), error);
  if (error) return InvalidArgument("cannot write {}: {}", name_, error.message());
  target_ = target;
  temporary_ = target.parent_path() / fmt::format(".tensorops-{:08x}", std::random_device()());

  struct stat replaced = {};
  const bool replaces = stat(target_.c_str(), &replaced) == 0;
  if (replaces && access(target_.c_str(), W_OK) != 0) return FileError("write", name_);
  const mode_t mode = replaces ? replaced.st_mode & 0777 : 0666;

  // A file without a name vanishes even if the process is killed. Not every file system has them.
  int descriptor = open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  if (descriptor < 0) {
    descriptor = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    temporary_has_name_ = descriptor >= 0;
  }
  if (descriptor < 0) return FileError("write", name_);
  if (replaces) fchmod(descriptor, mode);
  file_ = fdopen(descriptor, "wb");
  return absl::OkStatus();
}

Output::~Output() {
  if (file_ != nullptr && file_ != stdout) std::fclose(file_);
  if (temporary_has_name_) unlink(temporary_.c_str());
}

absl::Status Output::Write(std::string_view bytes) {
  std::string printable;
  if (is_terminal_) bytes = printable = Printable(bytes, "\n\t");
  if (bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_) == 1) {
    return absl::OkStatus();
  }
  return FileError("write", name_);
}

absl::Status Output::Seek(uint64_t offset) {
  const bool moved = fseeko(file_, static_cast<off_t>(offset), SEEK_SET) == 0;
  return moved ? absl::OkStatus() : FileError("write", name_);
}

absl::Status Output::Flush() {
  const bool flushed = std::fflush(file_) == 0 && (temporary_.empty() || fsync(fileno(file_)) == 0);
  return flushed ? absl::OkStatus() : FileError("write", name_);
}

absl::Status Output::Commit() {
  RETURN_IF_ERROR(Flush());
  if (temporary_.empty()) return absl::OkStatus();
  if (!temporary_has_name_) {
    const std::string unnamed = fmt::format("/proc/self/fd/{}", fileno(file_));
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return FileError("write", name_);
    }
    temporary_has_name_ = true;
  }
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) return FileError("write", name_);
  temporary_has_name_ = false;
  return absl::OkStatus();
}

}  // namespace tensorops::cli
