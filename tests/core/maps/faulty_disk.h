#pragma once

#include <pthread.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>

namespace tensorops {

// The real file system, but for faults on demand. It also knows what a power cut would keep.
class FaultyDisk final : public rocksdb::FileSystemWrapper {
 public:
  using IOStatus = rocksdb::IOStatus;

  FaultyDisk() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}
  const char* Name() const override { return "FaultyDisk"; }

  std::atomic<bool> full = false;
  // The bytes reach the file, but its sync fails: the worst case, since they may yet be read.
  std::atomic<bool> syncs_fail = false;
  // Makes the append or sync with this number fail, and all after it. Negative for none.
  // Compactions are left out, since when they run is a matter of chance.
  std::atomic<int> operations_left = -1;
  std::atomic<bool> full_for_compactions = false;
  std::atomic<bool> hold_log_syncs = false;
  std::atomic<int> log_syncs = 0;
  // Holds every append, sync and question about free space.
  std::atomic<bool> stalled = false;
  // Holds the appends to snapshots alone.
  std::atomic<bool> hold_snapshots = false;
  // Threads that those two are holding.
  std::atomic<int> held = 0;

  // If set, the files under `root` may take this much, and so may be filled by anyone.
  std::filesystem::path root;
  std::atomic<size_t> capacity = SIZE_MAX;
  std::atomic<size_t> most_used = 0;

  size_t Used() {
    size_t used = 0;
    std::error_code gone;
    for (std::filesystem::recursive_directory_iterator entry(root, gone), end; entry != end;
         entry.increment(gone)) {
      const size_t size = entry->file_size(gone);
      if (!gone) used += size;
    }
    most_used = std::max<size_t>(most_used, used);
    return used;
  }

  IOStatus GetFreeSpace(const std::string& path, const rocksdb::IOOptions& options, uint64_t* free,
                        rocksdb::IODebugContext* debug) override {
    HoldWhile(stalled);
    if (root.empty()) return target()->GetFreeSpace(path, options, free, debug);
    const size_t limit = capacity;
    *free = limit - std::min(limit, Used());
    return IOStatus::OK();
  }

  // Copies the store at `from` as it would be after losing all that has not been synced.
  void CopySynced(const std::filesystem::path& from, const std::filesystem::path& to) {
    const std::lock_guard lock(mutex_);
    std::filesystem::copy(from, to, std::filesystem::copy_options::recursive);
    for (const auto& [path, size] : synced_sizes_) {
      const auto copy = to / std::filesystem::relative(path, from);
      if (std::filesystem::exists(copy)) std::filesystem::resize_file(copy, size);
    }
  }

  IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           rocksdb::IODebugContext* debug) override {
    IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<File>(*this, path, std::move(*file));
    return status;
  }

 private:
  class File final : public rocksdb::FSWritableFileOwnerWrapper {
   public:
    File(FaultyDisk& disk, std::string path, std::unique_ptr<rocksdb::FSWritableFile> file)
        : FSWritableFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {
      RecordSynced();
    }

    IOStatus Append(const rocksdb::Slice& data, const rocksdb::IOOptions& options,
                    rocksdb::IODebugContext* debug) override {
      disk_.HoldWhile(disk_.stalled);
      if (path_.find("/bases/") != std::string::npos) disk_.HoldWhile(disk_.hold_snapshots);
      const bool fails = (!disk_.root.empty() && disk_.Used() + data.size() > disk_.capacity) ||
                         disk_.full || (disk_.full_for_compactions && InCompaction()) ||
                         disk_.TakeOperation();
      // As a real disk does, it takes the part that fits.
      const rocksdb::Slice taken(data.data(), fails ? data.size() / 2 : data.size());
      size_ += taken.size();
      IOStatus status = target()->Append(taken, options, debug);
      return fails ? IOStatus::NoSpace("injected") : status;
    }
    IOStatus Append(const rocksdb::Slice& data, const rocksdb::IOOptions& options,
                    const rocksdb::DataVerificationInfo&, rocksdb::IODebugContext* debug) override {
      return Append(data, options, debug);
    }
    IOStatus Sync(const rocksdb::IOOptions&, rocksdb::IODebugContext*) override {
      disk_.HoldWhile(disk_.stalled);
      if (path_.ends_with(".log")) {
        ++disk_.log_syncs;
        while (disk_.hold_log_syncs) std::this_thread::yield();
      }
      if (disk_.syncs_fail || disk_.TakeOperation()) return IOStatus::IOError("injected");
      RecordSynced();
      return IOStatus::OK();
    }
    IOStatus Fsync(const rocksdb::IOOptions& options, rocksdb::IODebugContext* debug) override {
      return Sync(options, debug);
    }

   private:
    void RecordSynced() {
      const std::lock_guard lock(disk_.mutex_);
      disk_.synced_sizes_[path_] = size_;
    }

    FaultyDisk& disk_;
    const std::string path_;
    std::atomic<size_t> size_ = 0;
  };

  void HoldWhile(const std::atomic<bool>& flag) {
    if (!flag) return;
    ++held;
    while (flag) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    --held;
  }

  static bool InCompaction() {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    return std::string_view(name.data()).starts_with("rocksdb:low");
  }

  bool TakeOperation() {
    if (InCompaction()) return false;
    int left = operations_left;
    while (left > 0 && !operations_left.compare_exchange_weak(left, left - 1)) {
    }
    return left == 0;
  }

  std::mutex mutex_;
  std::map<std::string, size_t> synced_sizes_;
};

// Polls until `condition` holds, for a minute at most.
template <typename Condition>
bool Soon(Condition condition) {
  for (int attempt = 0; attempt < 60'000; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

}  // namespace tensorops
