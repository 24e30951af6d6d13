#include "core/maps/redis/redis_reading.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

class RedisReading : public MapReading {
 public:
  explicit RedisReading(const RedisMap::Host& host) : host_(host) {}

  absl::Status ReadWhole(const OpContext& context,
                         absl::FunctionRef<absl::Status()> read) override {
    const Clock::time_point give_up = Clock::now() + host_.options.timeout;
    do {
      RETURN_IF_ERROR(PinToNow(context));
      absl::Status status = read();
      const auto too_old = [](const RedisMap* map) { return map != nullptr && map->too_old(); };
      if (std::none_of(pinned_.begin(), pinned_.end(), too_old)) return status;
    } while (Clock::now() < give_up);
    return Error(Reason::kStoreUnavailable,
                 "more was written to Redis during each try at the read than its log holds; mirror "
                 "the maps (--redis-mirror), or write less at once");
  }

 protected:
  const RedisMap::Host& host() const { return host_; }

  std::shared_ptr<RedisMap> Pinned(const MapRecord& record, const MapState& state) const {
    return std::make_shared<RedisMap>(record, host_, state, RedisMap::Reads::kAsOfState);
  }

  void SetMaps(const std::vector<std::shared_ptr<RedisMap>>& pinned) {
    maps.assign(pinned.begin(), pinned.end());
    pinned_.clear();
    positions.clear();
    for (const std::shared_ptr<RedisMap>& map : pinned) {
      pinned_.push_back(map.get());
      positions.push_back(map == nullptr ? 0 : map->state().position);
    }
  }

 private:
  // Calls SetMaps with handles of one moment, which must be during the call.
  virtual absl::Status PinToNow(const OpContext& context) = 0;

  const RedisMap::Host& host_;
  // The same as `maps`.
  std::vector<const RedisMap*> pinned_;
};

class NamesReading final : public RedisReading {
 public:
  NamesReading(const RedisMap::Host& host, std::span<const std::string> names)
      : RedisReading(host), names_(names) {}

  bool in_memory() const override { return names_.empty(); }
  bool TryLock() override { return names_.empty(); }

 private:
  absl::Status PinToNow(const OpContext& context) override {
    if (names_.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto found, host().catalog.Find(context, names_));
    std::vector<std::shared_ptr<RedisMap>> pinned;
    pinned.reserve(found.size());
    for (const std::optional<Catalog::Found>& map : found) {
      pinned.push_back(map ? Pinned(map->record, map->state) : nullptr);
    }
    SetMaps(pinned);
    return absl::OkStatus();
  }

  const std::span<const std::string> names_;
};

class VersionReading final : public RedisReading {
 public:
  VersionReading(const RedisMap::Host& host, std::string_view name, int64_t number)
      : RedisReading(host), name_(name), number_(number) {}

  bool in_memory() const override { return false; }

  // One read both checks the pipelines that this server knows, and gives the maps' states.
  absl::Status AwaitVersion(const OpContext& context) override {
    if (version != nullptr) return absl::OkStatus();
    std::shared_ptr<const Catalog::Published> published = host().catalog.LastPublished();
    const auto read_states = [&] {
      return StatesOf(context, FindVersion(published->pipelines, name_, number_).value_or(nullptr));
    };
    ASSIGN_OR_RETURN(Catalog::States states, read_states());
    if (states.stamp != published->stamp) {
      ASSIGN_OR_RETURN(published, host().catalog.PipelinesAt(context, states.stamp));
      ASSIGN_OR_RETURN(states, read_states());
    }
    ASSIGN_OR_RETURN(const PipelineVersion* const found,
                     FindVersion(published->pipelines, name_, number_));
    std::vector<std::shared_ptr<RedisMap>> pinned(found->maps.size());
    for (size_t i = 0; i < pinned.size(); ++i) {
      if (found->maps[i].is_followed()) continue;
      ASSIGN_OR_RETURN(const MapRecord* const record, published->RecordOf(found->maps[i]));
      // Not kept between calls, since a handle renews the lease of a map that has been deleted.
      pinned[i] = Pinned(*record, states.maps[i]);
    }
    SetMaps(pinned);
    version = {published, found};
    unread_ = true;
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Catalog::States> StatesOf(const OpContext& context,
                                           const PipelineVersion* wanted) const {
    std::vector<uint64_t> ids;
    if (wanted != nullptr) {
      for (const MapBinding& map : wanted->maps) ids.push_back(map.id);
    }
    return host().catalog.StatesOf(context, ids);
  }

  absl::Status PinToNow(const OpContext& context) override {
    RETURN_IF_ERROR(AwaitVersion(context));
    if (version->follows_names()) return PinByName(context);
    if (std::exchange(unread_, false)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Catalog::States states, StatesOf(context, version.get()));
    std::vector<std::shared_ptr<RedisMap>> pinned;
    pinned.reserve(maps.size());
    for (const std::shared_ptr<Map>& map : maps) {
      pinned.push_back(Pinned(map->record(), states.maps[pinned.size()]));
    }
    SetMaps(pinned);
    return absl::OkStatus();
  }

  // Only one read can give the followed maps and all states as of one moment.
  absl::Status PinByName(const OpContext& context) {
    std::vector<std::string> names;
    for (const MapBinding& map : version->maps) names.push_back(map.name);
    ASSIGN_OR_RETURN(const auto found, host().catalog.Find(context, names));
    std::vector<std::shared_ptr<RedisMap>> pinned(names.size());
    for (size_t i = 0; i < pinned.size(); ++i) {
      const MapBinding& map = version->maps[i];
      if (found[i] && (map.is_followed() || found[i]->record.id == map.id)) {
        pinned[i] = Pinned(found[i]->record, found[i]->state);
      } else if (!map.is_followed()) {
        // The version has just been deleted, and its map can no longer change.
        ASSIGN_OR_RETURN(const MapState state, host().catalog.StateOf(context, map.id));
        pinned[i] = Pinned(maps[i]->record(), state);
      }
    }
    SetMaps(pinned);
    return absl::OkStatus();
  }

  const std::string name_;
  const int64_t number_;
  // Whether the handles are those of AwaitVersion, and no try has used them.
  bool unread_ = false;
};

}  // namespace

std::unique_ptr<MapReading> NewNamesReading(const RedisMap::Host& host,
                                            std::span<const std::string> names) {
  return std::make_unique<NamesReading>(host, names);
}

std::unique_ptr<MapReading> NewVersionReading(const RedisMap::Host& host, std::string_view name,
                                              int64_t number) {
  return std::make_unique<VersionReading>(host, name, number);
}

}  // namespace tensorops::redis
