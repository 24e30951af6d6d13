#include "core/maps/disk/volume.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

constexpr size_t kUsualReserveBytes = 64 * kMiB;
constexpr char kBallastFile[] = "BALLAST";

size_t DefaultReserve(const fs::path& path) {
  std::error_code ignored;  // The capacity is then the largest number.
  return std::min(kUsualReserveBytes, fs::space(path, ignored).capacity / 8);
}

}  // namespace

Volume::Operation::Operation(Volume& volume) : volume_(volume) {
  Lock lock(volume_.mutex_);
  start_ = volume_.starts_.insert(volume_.starts_.end(), Clock::now());
}

Volume::Operation::~Operation() {
  Lock lock(volume_.mutex_);
  volume_.starts_.erase(start_);
}

Volume::Volume(const DiskOptions& options)
    : path_(options.path),
      env_(options.env),
      reserve_bytes_(options.reserve_bytes.value_or(DefaultReserve(path_))),
      working_bytes_(std::min(reserve_bytes_, kUsualReserveBytes)),
      ballast_bytes_(options.keep_ballast ? working_bytes_ / 16 : 0) {}

// If the disk will not say, it counts as empty, and the write itself will tell.
size_t Volume::FreeBytes() {
  const Operation operation(*this);
  uint64_t free = 0;
  std::error_code error;
  if (env_ == nullptr) {
    // RocksDB's figure would let root eat into the file system's own reserve.
    free = fs::space(path_, error).available;
  } else if (!env_->GetFreeSpace(path_, &free).ok()) {
    return SIZE_MAX;
  }
  if (error) return SIZE_MAX;
  free_bytes_ = free;
  return free;
}

size_t Volume::WorkingBytes() {
  // Our own writes take several seconds to use up this much free space.
  constexpr size_t kAmpleBytes = 4096 * kMiB;
  return FreeBytes() >= kAmpleBytes ? 4 * working_bytes_ : working_bytes_;
}

size_t Volume::KeptFrom(WritePurpose purpose) const {
  if (purpose == WritePurpose::kNewRows) return reserve_bytes_;
  return working_bytes_ / (purpose == WritePurpose::kErase ? 2 : 4);
}

size_t Volume::FreeBytes(WritePurpose purpose) {
  const size_t free = FreeBytes();
  return free - std::min(free, KeptFrom(purpose));
}

absl::Status Volume::CheckSpace(WritePurpose purpose, size_t bytes) {
  if (FreeBytes(purpose) >= bytes) return absl::OkStatus();
  return Error(Reason::kStoreFull,
               "the store's disk is full: the write needs {} bytes, {} are free, and {} are kept "
               "for freeing space; delete a map, or enlarge the disk",
               bytes, free_bytes_.load(), KeptFrom(purpose));
}

void Volume::TrimBallast() {
  if (ballast_bytes_ == 0) return;
  const Operation operation(*this);
  const fs::path ballast = path_ / kBallastFile;
  const size_t free = FreeBytes();
  if (free < ballast_bytes_) {
    unlink(ballast.c_str());
  } else if (free >= working_bytes_) {
    const int file = open(ballast.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) return;  // Nearly always because it is there.
    if (posix_fallocate(file, 0, static_cast<off_t>(ballast_bytes_)) != 0) unlink(ballast.c_str());
    close(file);
  }
}

void Volume::Measure() {
  const Operation operation(*this);
  FreeBytes();
  size_t used = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path_, fs::directory_options::skip_permission_denied,
                                              error);
       entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    const size_t size = entry->file_size(error);
    if (!error) used += size;  // Otherwise it is no file, or has just been deleted.
  }
  used_bytes_ = used;
}

DiskHealth Volume::health() const {
  Lock lock(mutex_);
  return {.oldest_operation = starts_.empty() ? Clock::duration() : Clock::now() - starts_.front(),
          .free_bytes = free_bytes_,
          .used_bytes = used_bytes_,
          .needed_bytes = 2 * working_bytes_};
}

}  // namespace tensorops::disk
