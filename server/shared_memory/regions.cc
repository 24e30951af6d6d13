#include "server/shared_memory/regions.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "core/base/status.h"
#include "wire/shared_tensors.h"

namespace tensorops::server {
namespace {

constexpr size_t kMostRegionNameBytes = 255;

bool IsOnThisMachine(std::string_view peer) {
  constexpr std::array<std::string_view, 4> kLocal = {"unix:", "ipv4:127.", "ipv6:[::1]",
                                                      "ipv6:%5B::1%5D"};
  return std::any_of(kLocal.begin(), kLocal.end(),
                     [&](std::string_view start) { return peer.starts_with(start); });
}

// shm_open ignores them, and callers differ in whether they write one.
std::string_view WithoutLeadingSlashes(std::string_view key) {
  return key.substr(std::min(key.find_first_not_of('/'), key.size()));
}

absl::Status CheckRegionNames(const Region::Description& description, std::string_view prefix) {
  if (description.name.empty() || description.name.size() > kMostRegionNameBytes) {
    return InvalidArgument("name has {} bytes, but needs 1 to {}", description.name.size(),
                           kMostRegionNameBytes);
  }
  const std::string_view file = WithoutLeadingSlashes(description.key);
  if (description.key.size() > kMostRegionNameBytes ||
      file.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
    return InvalidArgument("key is {}, but needs to be /NAME, with no other slash, in {} bytes",
                           Quoted(description.key), kMostRegionNameBytes);
  }
  if (file.starts_with(WithoutLeadingSlashes(prefix))) return absl::OkStatus();
  return Error(absl::StatusCode::kPermissionDenied,
               "key is {}, but needs to start with {} (--shared-memory-prefix)",
               Quoted(description.key), Quoted(prefix));
}

}  // namespace

absl::StatusOr<Regions::Owned> Regions::For(std::string_view peer, std::string credential) {
  if (config_.shared_memory_prefix.empty()) {
    return absl::UnimplementedError(
        "shared memory is off; start the server with --shared-memory-prefix");
  }
  if (!IsOnThisMachine(peer)) {
    return absl::PermissionDeniedError(
        "shared memory is for callers that connect by a loopback address or a Unix socket");
  }
  return Owned(*this, std::move(credential));
}

// Lookups of regions wait neither for the predicate nor for the unmapping.
template <typename Predicate>
void Regions::RemoveIf(Predicate predicate) {
  std::vector<std::pair<Key, std::shared_ptr<Region>>> removed;
  {
    ReaderLock lock(mutex_);
    removed.assign(regions_.begin(), regions_.end());
  }
  std::erase_if(removed, [&](const auto& entry) { return !predicate(entry.first, *entry.second); });
  if (removed.empty()) return;
  Lock lock(mutex_);
  for (const auto& [key, region] : removed) {
    const auto entry = regions_.find(key);
    if (entry != regions_.end() && entry->second == region) regions_.erase(entry);
  }
}

void Regions::Sweep() {
  Lock probing(probe_mutex_);
  RemoveIf([](const Key&, const Region& region) {
    return !region.CheckIntact().ok() || region.IsAbandoned();
  });
}

void Regions::RemoveOrphans() {
  // The probe of a lock must not be taken for its owner's by Region::Open.
  Lock probing(probe_mutex_);
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/dev/shm", error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(WithoutLeadingSlashes(config_.shared_memory_prefix)) ||
        !name.ends_with(wire::kLockedRegionSuffix)) {
      continue;
    }
    const int file = open(entry->path().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file == -1) continue;
    struct stat status {};
    if (fstat(file, &status) == 0 && status.st_size > 0 && flock(file, LOCK_EX | LOCK_NB) == 0) {
      unlink(entry->path().c_str());
    }
    close(file);
  }
}

absl::StatusOr<std::vector<std::shared_ptr<Region>>> Regions::EvictFor(size_t size) {
  size_t count = regions_.size();
  size_t bytes = size;
  std::multimap<Region::Clock::time_point, Key> idle;
  const Region::Clock::time_point idle_since = Region::Clock::now() - kEvictableAfter;
  for (const auto& [key, region] : regions_) {
    bytes += region->bytes().size();
    if (region->last_use.load() < idle_since) idle.emplace(region->last_use.load(), key);
  }
  auto kept = idle.begin();
  for (; count >= config_.max_shared_regions || bytes > config_.max_shared_bytes; ++kept) {
    if (kept != idle.end()) {
      --count;
      bytes -= regions_.at(kept->second)->bytes().size();
    } else if (count >= config_.max_shared_regions) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the server has {} regions, which is its limit (--max-shared-regions)", count);
    } else {
      return Error(absl::StatusCode::kResourceExhausted,
                   "regions would have {} bytes in all, but the limit is {} (--max-shared-bytes)",
                   bytes, config_.max_shared_bytes);
    }
  }
  std::vector<std::shared_ptr<Region>> evicted;
  for (auto next = idle.begin(); next != kept; ++next) {
    evicted.push_back(std::move(regions_.extract(next->second).mapped()));
  }
  return evicted;
}

absl::Status Regions::Owned::Register(Region::Description description) const {
  Regions& all = *regions_;
  RETURN_IF_ERROR(CheckRegionNames(description, all.config_.shared_memory_prefix));
  all.Sweep();
  Key key(credential_, description.name);
  Lock probing(all.probe_mutex_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Region> region, Region::Open(std::move(description)));

  // Declared before the lock, so that lookups do not wait for the unmapping.
  std::vector<std::shared_ptr<Region>> evicted;
  Lock lock(all.mutex_);
  if (all.regions_.contains(key)) {
    return Error(absl::StatusCode::kAlreadyExists, "the region {} is registered already",
                 Quoted(key.second));
  }
  for (const auto& [other_key, other] : all.regions_) {
    if (other_key.first != credential_ && other->IsSameObject(*region)) {
      return Error(absl::StatusCode::kPermissionDenied,
                   "the shared memory {} is registered with another credential",
                   Quoted(region->description().key));
    }
  }
  ASSIGN_OR_RETURN(evicted, all.EvictFor(region->bytes().size()));
  all.regions_.emplace(std::move(key), region);
  return absl::OkStatus();
}

void Regions::Owned::Unregister(std::string_view name) const {
  regions_->RemoveIf([&](const Key& key, const Region&) {
    return key.first == credential_ && (name.empty() || key.second == name);
  });
}

absl::StatusOr<std::shared_ptr<Region>> Regions::Owned::Find(std::string_view name) const {
  Regions& all = *regions_;
  const Key key(credential_, name.substr(0, kMostRegionNameBytes + 1));
  ReaderLock lock(all.mutex_);
  const auto entry = all.regions_.find(key);
  if (entry == all.regions_.end()) {
    return Error(Reason::kRegionAbsent, "there is no region {}; register it", Quoted(name));
  }
  RETURN_IF_ERROR(entry->second->CheckIntact());
  entry->second->last_use = Region::Clock::now();
  return entry->second;
}

std::vector<Region::Description> Regions::Owned::List() const {
  Regions& all = *regions_;
  std::vector<Region::Description> descriptions;
  ReaderLock lock(all.mutex_);
  for (const auto& [key, region] : all.regions_) {
    if (key.first == credential_) descriptions.push_back(region->description());
  }
  return descriptions;
}

}  // namespace tensorops::server
