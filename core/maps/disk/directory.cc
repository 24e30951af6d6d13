#include "core/maps/disk/directory.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/maps/disk/files.h"
#include "core/maps/map_record.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

constexpr char kFormatName[] = "tensorops-maps";
constexpr char kFormatFile[] = "FORMAT";
// Renamed to kFormatFile. In a new directory, it is there from before the database is created.
constexpr char kPendingFormatFile[] = "FORMAT.new";
constexpr char kSyncedFile[] = "SYNCED";
// Empty, and never removed, since two processes could then lock different files.
constexpr char kLockFile[] = "LOCK";
// The top of a fresh volume has this.
constexpr char kLostAndFound[] = "lost+found";

template <typename... Args>
absl::Status Refusal(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kFailedPrecondition, format, std::forward<Args>(args)...);
}

absl::Status SystemError(std::string_view action, const fs::path& path) {
  return Refusal("cannot {} {}: {}", action, path.string(), std::strerror(errno));
}

absl::Status TryLock(int descriptor, int operation, const fs::path& directory) {
  if (flock(descriptor, operation | LOCK_NB) == 0) return absl::OkStatus();
  if (errno != EWOULDBLOCK) return SystemError("lock", directory);
  return Refusal("another server is using {}; stop it, or give this one its own --store",
                 directory.string());
}

// Only an owner may change a mode, and a volume's mount point belongs to root, as with Kubernetes'
// fsGroup. That is no fault, since the modes of its entries protect the data.
void MakePrivate(const fs::path& directory) {
  const auto close_to_others = [](const fs::path& path) {
    std::error_code error;
    fs::permissions(path, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                    error);
    return error;
  };
  std::ignore = close_to_others(directory);
  bool warned = false;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(directory,
                                              fs::directory_options::skip_permission_denied, error);
       entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    if (entry->is_symlink(error) || entry->path().filename() == kLostAndFound) continue;
    if (const std::error_code failure = close_to_others(*entry);
        failure && !std::exchange(warned, true)) {
      spdlog::warn("cannot make {} private to its owner: {}", entry->path().string(),
                   failure.message());
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Directory>> Directory::Open(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return Refusal("cannot create {}: {}", path.string(), error.message());
  ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Take(path));
  // Before the lock, so that a stranger's directory gets no lock file, and again under it.
  RETURN_IF_ERROR(directory->Identify());
  RETURN_IF_ERROR(directory->LockFile(O_RDWR | O_CREAT, LOCK_EX));
  RETURN_IF_ERROR(directory->Identify());
  if (!directory->initialised_) RETURN_IF_ERROR(directory->WritePendingFormat(directory->version_));
  MakePrivate(path);
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::OpenDamaged(const fs::path& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Take(path));
  std::error_code error;
  if (!fs::is_directory(directory->database(), error)) {
    return Refusal("{} has no db in it, so it is not a tensorops data directory", path.string());
  }
  // NFS grants an exclusive lock only on a file that is open for writing, which this may not be.
  if (fs::exists(path / kLockFile, error)) RETURN_IF_ERROR(directory->LockFile(O_RDONLY, LOCK_SH));
  if (fs::exists(path / kFormatFile, error)) {
    const absl::Status format = directory->ReadFormat();
    if (!absl::IsDataLoss(format)) RETURN_IF_ERROR(format);
  }
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Take(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return SystemError("open", path);
  std::unique_ptr<Directory> directory(new Directory(path, descriptor));
  // This guards a directory that has no lock file, but only against processes of this machine.
  RETURN_IF_ERROR(TryLock(descriptor, LOCK_EX, path));
  return directory;
}

// Network file systems share the locks of regular files between machines.
absl::Status Directory::LockFile(int open_flags, int operation) {
  lock_file_ = open((path_ / kLockFile).c_str(), open_flags | O_CLOEXEC, 0600);
  if (lock_file_ < 0) return SystemError("open", path_ / kLockFile);
  return TryLock(lock_file_, operation, path_);
}

Directory::~Directory() {
  if (synced_file_ >= 0) close(synced_file_);
  if (lock_file_ >= 0) close(lock_file_);
  close(descriptor_);
}

absl::Status Directory::Damaged(const absl::Status& cause) const {
  if (!absl::IsDataLoss(cause)) return cause;
  return Error(absl::StatusCode::kDataLoss,
               "{0} is damaged, and was left as it is: {1}; restore it from a backup, or save what "
               "is readable with: tensorops-server salvage {0} NEW_DIRECTORY",
               path_.string(), MessageOf(cause));
}

absl::Status Directory::ReadFormat() {
  std::ifstream file(path_ / kFormatFile);
  if (!file) return SystemError("read", path_ / kFormatFile);
  std::string name;
  int version = 0;
  if (!(file >> name >> version) || name != kFormatName || version < 1) {
    return Error(absl::StatusCode::kDataLoss, "{} should read \"{} VERSION\"", kFormatFile,
                 kFormatName);
  }
  if (version > NewestStoredVersion()) {
    return Refusal("{} has format version {}, but this server reads up to {}; run a newer server",
                   path_.string(), version, NewestStoredVersion());
  }
  version_ = version;
  initialised_ = true;
  return absl::OkStatus();
}

absl::Status Directory::Identify() {
  std::error_code error;
  if (fs::exists(path_ / kFormatFile, error)) return Damaged(ReadFormat());
  if (fs::exists(path_ / kPendingFormatFile, error)) return absl::OkStatus();
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    const fs::path name = entry.path().filename();
    if (name == kLostAndFound || name == kLockFile) continue;
    return Refusal("{} is not empty and has no {} file, so it is not a tensorops data directory",
                   path_.string(), kFormatFile);
  }
  return absl::OkStatus();
}

absl::Status Directory::WritePendingFormat(int version) const {
  return WriteSynced(path_ / kPendingFormatFile, fmt::format("{} {}\n", kFormatName, version));
}

absl::Status Directory::AdoptPendingFormat() const {
  if (rename((path_ / kPendingFormatFile).c_str(), (path_ / kFormatFile).c_str()) == 0) {
    return absl::OkStatus();
  }
  return FileError("create", path_ / kFormatFile);
}

absl::Status Directory::MarkInitialised() {
  if (initialised_) return absl::OkStatus();
  RETURN_IF_ERROR(AdoptPendingFormat());
  initialised_ = true;
  RETURN_IF_ERROR(Sync(path_));
  return Sync(path_ / "..");
}

absl::Status Directory::RaiseFormatTo(int version) {
  Lock lock(format_mutex_);
  if (version <= version_) return absl::OkStatus();
  RETURN_IF_ERROR(WritePendingFormat(version));
  RETURN_IF_ERROR(AdoptPendingFormat());
  RETURN_IF_ERROR(Sync(path_));
  version_ = version;
  return absl::OkStatus();
}

absl::Status Directory::SyncEverything() const {
  return syncfs(descriptor_) == 0 ? absl::OkStatus() : SystemError("sync", path_);
}

absl::Status Directory::CheckReachesSynced(uint64_t last_sequence) const {
  // The number is written twice, so that damage to this file is not taken for lost writes.
  uint64_t first = 0;
  uint64_t second = 0;
  std::ifstream(path_ / kSyncedFile) >> first >> second;
  if (first != second || last_sequence >= first) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss,
               "the database is readable up to write {}, but {} was acknowledged", last_sequence,
               first);
}

void Directory::RecordSyncedSequence(uint64_t sequence) {
  Lock lock(mutex_);
  if (sequence <= synced_) return;
  synced_ = sequence;
  if (synced_file_ < 0) {
    synced_file_ = open((path_ / kSyncedFile).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  }
  // A failure only lets the copy fall behind.
  const std::string text = fmt::format("{0:020} {0:020}\n", sequence);
  [[maybe_unused]] const ssize_t written = pwrite(synced_file_, text.data(), text.size(), 0);
}

void Directory::PersistSyncedSequence() {
  int file = -1;
  {
    Lock lock(mutex_);
    if (std::exchange(persisted_, synced_) != synced_) file = synced_file_;
  }
  if (file >= 0) fdatasync(file);
}

}  // namespace tensorops::disk
