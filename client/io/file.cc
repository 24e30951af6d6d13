#include "client/io/file.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>
#include <utility>
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {

absl::StatusOr<Input> Input::Open(const std::string& path) {
  Input input;
  if (path == "-") {
    static bool taken = false;
    if (std::exchange(taken, true)) return InvalidArgument("only one input can be \"-\"");
    input.name_ = "standard input";
    input.file_.reset(stdin, [](std::FILE*) {});
  } else {
    std::FILE* const file = std::fopen(path.c_str(), "rbe");
    if (file == nullptr) return FileError("open", path);
    input.name_ = path;
    input.file_.reset(file, [](std::FILE* file) { std::fclose(file); });
  }
  struct stat status = {};
  if (fstat(fileno(input.file_.get()), &status) == 0 && S_ISREG(status.st_mode)) {
    input.size_ = static_cast<uint64_t>(status.st_size);
  }
  return input;
}

Input Input::FromBytes(std::string name, std::string_view bytes) {
  Input input;
  input.name_ = std::move(name);
  input.buffer_ = bytes;
  return input;
}

absl::StatusOr<std::string_view> Input::Peek(size_t count) {
  constexpr size_t kBlockBytes = 64 * kKiB;
  while (file_ && buffer_.size() - buffer_start_ < count) {
    buffer_.erase(0, std::exchange(buffer_start_, 0));
    const size_t kept = buffer_.size();
    buffer_.resize(kept + kBlockBytes);
    buffer_.resize(kept + std::fread(buffer_.data() + kept, 1, kBlockBytes, file_.get()));
    if (std::ferror(file_.get())) return FileError("read", "it");
    if (std::feof(file_.get())) file_.reset();
  }
  return std::string_view(buffer_).substr(buffer_start_, count);
}

absl::StatusOr<std::string_view> Input::Read(size_t count) {
  ASSIGN_OR_RETURN(const std::string_view bytes, Peek(count));
  buffer_start_ += bytes.size();
  position_ += bytes.size();
  return bytes;
}

absl::StatusOr<std::string_view> Input::ReadExactly(size_t count) {
  ASSIGN_OR_RETURN(const std::string_view bytes, Read(count));
  if (bytes.size() != count) return InvalidArgument("it is cut short after {} bytes", position_);
  return bytes;
}

std::optional<double> Input::fraction_read() const {
  if (size_ == 0) return std::nullopt;
  return static_cast<double>(position_) / static_cast<double>(size_);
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
    RETURN_IF_ERROR(output->OpenDraft());
  }
  if (output->file_ == nullptr) return FileError("write", path);
  output->is_terminal_ = isatty(fileno(output->file_)) == 1;
  return output;
}

absl::Status Output::OpenDraft() {
  // A link keeps pointing to the file, and the draft lies on the same file system.
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(name_, error), error);
  if (error) return InvalidArgument("cannot write {}: {}", name_, error.message());
  target_ = target;
  draft_ = target.parent_path() / fmt::format(".tensorops-{:08x}", std::random_device()());

  struct stat replaced = {};
  const bool replaces = stat(target_.c_str(), &replaced) == 0;
  if (replaces && access(target_.c_str(), W_OK) != 0) return FileError("write", name_);
  const mode_t mode = replaces ? replaced.st_mode & 0777 : 0666;

  // A file without a name vanishes even if the process is killed. Not every file system has them.
  int descriptor = open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  if (descriptor < 0) {
    descriptor = open(draft_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    draft_has_name_ = descriptor >= 0;
  }
  if (descriptor < 0) return FileError("write", name_);
  if (replaces) fchmod(descriptor, mode);
  file_ = fdopen(descriptor, "wb");
  return absl::OkStatus();
}

Output::~Output() {
  if (file_ != nullptr && file_ != stdout) std::fclose(file_);
  if (draft_has_name_) unlink(draft_.c_str());
}

absl::Status Output::Write(std::string_view bytes) {
  std::string printable;
  if (is_terminal_) bytes = printable = Printable(bytes, "\n\t");
  if (bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_) == 1) {
    return absl::OkStatus();
  }
  return FileError("write", name_);
}

absl::Status Output::Flush() {
  const bool flushed = std::fflush(file_) == 0 && (draft_.empty() || fsync(fileno(file_)) == 0);
  return flushed ? absl::OkStatus() : FileError("write", name_);
}

absl::Status Output::Commit() {
  RETURN_IF_ERROR(Flush());
  if (draft_.empty()) return absl::OkStatus();
  if (!draft_has_name_) {
    const std::string unnamed = fmt::format("/proc/self/fd/{}", fileno(file_));
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return FileError("write", name_);
    }
    draft_has_name_ = true;
  }
  if (std::rename(draft_.c_str(), target_.c_str()) != 0) return FileError("write", name_);
  draft_has_name_ = false;
  return absl::OkStatus();
}

}  // namespace tensorops::cli
