#include "client/cli/io/input.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <utility>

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

}  // namespace tensorops::cli
