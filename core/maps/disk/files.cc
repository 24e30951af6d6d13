#include "core/maps/disk/files.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>

#include "core/base/status.h"

namespace tensorops::disk {

namespace fs = std::filesystem;

absl::Status FileError(std::string_view action, const fs::path& path) {
  const int cause = errno;
  return Error(cause == ENOSPC || cause == EDQUOT ? Reason::kStoreFull : Reason::kStoreUnavailable,
               "cannot {} {}: {}", action, path.string(), std::strerror(cause));
}

absl::StatusOr<std::string> ReadWhole(const fs::path& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) return FileError("open", path);
  std::string bytes(static_cast<size_t>(file.tellg()), '\0');
  if (!file.seekg(0).read(bytes.data(), std::ssize(bytes))) return FileError("read", path);
  return bytes;
}

absl::Status Sync(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return FileError("open", path);
  const absl::Cleanup closer = [file] { close(file); };
  return fsync(file) == 0 ? absl::OkStatus() : FileError("sync", path);
}

absl::Status WriteSynced(const fs::path& path, std::string_view bytes) {
  if (!std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes)).flush()) {
    absl::Status failure = FileError("write", path);
    unlink(path.c_str());
    return failure;
  }
  RETURN_IF_ERROR(Sync(path));
  return Sync(path.parent_path());
}

std::vector<std::pair<uint64_t, fs::path>> NumberedFiles(const fs::path& directory,
                                                         std::string_view suffix) {
  std::vector<std::pair<uint64_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (number != 0 && name.ends_with(suffix)) files.emplace_back(number, entry->path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace tensorops::disk
