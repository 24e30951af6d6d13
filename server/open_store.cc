#include "server/open_store.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "core/base/status.h"
#include "core/maps/disk/disk_journal.h"
#include "core/maps/redis/redis_store.h"
#include "server/redis_options.h"

namespace tensorops::server {
namespace {

std::chrono::milliseconds MillisecondsOf(Seconds time) {
  return std::chrono::round<std::chrono::milliseconds>(time);
}

void WarnOfSharedTables(const MapStore& store, const Cancellation& cancellation) {
  // If the pipelines cannot be read, the calls that need them say why.
  const auto pipelines = store.Pipelines(OpContext(nullptr, {}, &cancellation));
  if (!pipelines.ok()) return;
  for (const std::string& sentence : DescribeSharedTables(**pipelines)) {
    spdlog::warn("{}", sentence);
  }
}

}  // namespace

absl::StatusOr<ClaimedStore> ClaimedStore::Claim(const Config& config) {
  constexpr std::string_view kDirectory = "dir:";
  ClaimedStore store;
  store.local_ = {.max_bytes = config.max_map_bytes,
                  .max_maps = config.max_maps,
                  .staged_timeout = MillisecondsOf(config.staged_timeout)};
  if (config.has_remote_store()) {
    ASSIGN_OR_RETURN(store.redis_, RedisOptionsOf(config));
    store.mirror_ = {config.redis_mirror, MillisecondsOf(config.redis_max_staleness)};
  } else if (!config.redis_mirror.empty()) {
    return InvalidArgument("--redis-mirror needs --store to be redis://HOST:PORT");
  } else if (config.store == "memory") {
    store.journal_ = NoJournal();
  } else if (config.store.starts_with(kDirectory) && config.store != kDirectory) {
    ASSIGN_OR_RETURN(store.journal_,
                     OpenDiskJournal({.path = config.store.substr(kDirectory.size()),
                                      .sync_writes = config.sync_writes}));
    store.local_.checkpoint_slack_bytes = 16 * kMiB;
  } else {
    // The rest of an address could hold a password.
    return InvalidArgument(
        "--store starts with {}, but needs to be dir:PATH or memory or redis://HOST:PORT",
        Quoted(config.store.substr(0, config.store.find(':'))));
  }
  return store;
}

absl::StatusOr<std::unique_ptr<MapStore>> ClaimedStore::Open(const Cancellation& cancellation) {
  const auto open = [&]() -> absl::StatusOr<std::unique_ptr<MapStore>> {
    if (!redis_) return OpenLocalStore(local_, std::move(journal_), cancellation);
    ASSIGN_OR_RETURN(std::unique_ptr<RedisMapStore> redis, OpenRedisStore(*redis_, cancellation));
    if (mirror_.patterns.empty()) return redis;
    return OpenMirrorStore(std::move(redis), mirror_, cancellation);
  };
  ASSIGN_OR_RETURN(std::unique_ptr<MapStore> store, open());
  WarnOfSharedTables(*store, cancellation);
  return store;
}

std::string DescribeStore(const Config& config, const MapStore& store) {
  if (store.remote()) return "maps in " + config.store;
  return fmt::format("{} maps in {}", store.List({}).value_or(std::vector<MapInfo>()).size(),
                     config.store);
}

}  // namespace tensorops::server
