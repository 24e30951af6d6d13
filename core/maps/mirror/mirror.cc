#include "core/maps/mirror/mirror.h"

#include <fnmatch.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace tensorops {
namespace {

using redis::Milliseconds;

// While nothing is written, freshness is renewed this often, or four times within the staleness.
constexpr Milliseconds kLongestHeartbeat(250);
constexpr Milliseconds kNoWait(1);
// Silence in the log keeps a finished load waiting for no longer.
constexpr Milliseconds kHeartbeatWhileLoading(20);
constexpr Milliseconds kPauseAfterFault(100);
// The pause between the tries at one map doubles from the first to the second.
constexpr Milliseconds kLeastPauseBetweenLoads(250);
constexpr Milliseconds kMostPauseBetweenLoads(8000);
// Writers do not wait for a mirror that is further behind.
constexpr Milliseconds kMostLagToAwait(1000);
// A map that did not fit is tried again once there is this much more space for each of its rows.
constexpr double kGrowthWorthATry = 1.125;

bool Matches(std::span<const std::string> patterns, const std::string& name) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

size_t FreeBytesOf(const Quota& memory) {
  return memory.limit() - std::min(memory.limit(), memory.used());
}

double RowBytesWorthATry(size_t free_bytes, int64_t rows) {
  return kGrowthWorthATry * static_cast<double>(free_bytes) /
         static_cast<double>(std::max<int64_t>(rows, 1));
}

// Readers see an ApplyChanges whole. A failure is one for lack of memory, or a fault in Redis's
// data.
absl::Status ApplyToCopies(const redis::Entry& entry, std::span<const LocalMap::Change> changes) {
  if (changes.empty()) return absl::OkStatus();
  if (entry.kind == redis::Entry::Kind::kChanges) {
    return LocalMap::ApplyChanges(changes, {entry.position});
  }
  for (const LocalMap::Change& change : changes) {
    RETURN_IF_ERROR(change.map->Write({}, {Mutation::Kind::kErase, {change.erases}}).status());
    RETURN_IF_ERROR(change.map->Write({}, {Mutation::Kind::kInsert, change.inserts}).status());
  }
  return absl::OkStatus();
}

}  // namespace

Mirror::Mirror(RedisMapStore& redis, MirrorOptions options)
    : redis_(redis),
      follower_(redis.follower()),
      options_(std::move(options)),
      host_{*journal_, redis.memory(), [](LocalMap&, size_t) {}, [](LocalMap&) {}},
      task_("mirror", Milliseconds(0), [this](const OpContext& context) { Follow(context); }) {}

Mirror::~Mirror() { closing_.Cancel(); }

void Mirror::AwaitOwnWrites() {
  const Follower::Written written = follower_.last_written();
  Lock lock(progress_mutex_);
  // Without a log there is no entry to wait for, and no copy either.
  const bool logged = written.lsn != redis::Lsn();
  while (as_of_ <= written.time) {
    if (logged && recent_[written.lsn.number % recent_.size()] == written.lsn) return;
    const Clock::time_point give_up = as_of_ + kMostLagToAwait;
    if (!logged || Clock::now() >= give_up) {
      needed_ = std::max(needed_, written.time);
      UpdateFreshness();
      return;
    }
    progressed_.wait_until(progress_mutex_, give_up);
  }
}

void Mirror::UpdateFreshness() {
  fresh_until_ = as_of_ > needed_ ? as_of_ + options_.max_staleness : Clock::time_point();
}

void Mirror::NoteProgress(std::span<const redis::Entry> entries, Clock::time_point as_of) {
  {
    Lock lock(progress_mutex_);
    for (const redis::Entry& entry : entries) {
      recent_[entry.lsn.number % recent_.size()] = entry.lsn;
    }
    as_of_ = as_of;
    UpdateFreshness();
  }
  progressed_.notify_all();
}

MirrorHealth Mirror::health() const {
  MirrorHealth health{.reloads = reloads_};
  {
    Lock lock(progress_mutex_);
    health.lag = Clock::now() - std::max(as_of_, start_time_);
  }
  ReaderLock lock(shown_mutex_);
  for (const auto& [name, map] : shown_.maps) ++health.maps.at(static_cast<size_t>(map.state));
  return health;
}

absl::Status Mirror::Fill(Load& load) {
  const OpContext context(nullptr, {}, &closing_);
  const auto check_wanted = [&] { return load.wanted ? closing_.Check() : absl::CancelledError(); };
  RETURN_IF_ERROR(check_wanted());
  ASSIGN_OR_RETURN(const auto named, redis_.OpenAll(context, {&load.name, 1}));
  if (named.front() == nullptr || named.front()->id() != load.record.id) {
    return absl::AbortedError("it has lost its name");
  }
  // A map that is bound not to fit is spared the log, and Redis a load.
  ASSIGN_OR_RETURN(const MapInfo info, named.front()->Describe(context));
  const size_t free_bytes = FreeBytesOf(host_.memory);
  const double least = load.least_row_bytes * static_cast<double>(info.size);
  if (least > static_cast<double>(free_bytes)) {
    return Error(Reason::kStoreFull,
                 "its {} rows need {:.0f} bytes or more, but {} are free (--max-map-bytes)",
                 info.size, least, free_bytes);
  }

  std::shared_ptr<LocalMap> copy(new LocalMap(load.record, host_), [this](LocalMap* unused) {
    reaper_.Submit([unused] { delete unused; });
  });
  ASSIGN_OR_RETURN(const Follower::Loaded loaded,
                   follower_.Load(context, load.record, [&](const Mutation& mutation) {
                     RETURN_IF_ERROR(check_wanted());
                     absl::Status status = copy->Write(context, mutation).status();
                     if (!status.ok())
                       load.least_row_bytes = RowBytesWorthATry(free_bytes, info.size);
                     return status;
                   }));
  copy->Settle();
  copy->set_position(loaded.position);
  load.copy = std::move(copy);
  load.lsn = loaded.lsn;
  return absl::OkStatus();
}

void Mirror::Follow(const OpContext& context) {
  const absl::Status status = Step(context);
  if (!context.CheckWanted().ok()) return;
  if (absl::IsAborted(status)) {
    spdlog::warn("loading the mirrors again: {}", MessageOf(status));
    lsn_.reset();
    names_hold_ = false;
    changed_ = true;
    for (auto& [id, map] : maps_) {
      if (map.copy != nullptr) Drop(map, MirrorState::kLoading);
    }
  } else if (std::exchange(failing_, !status.ok()) != !status.ok()) {
    // The copies stay, since they may serve until they are stale, and then catch up.
    if (failing_) {
      spdlog::warn("the mirrors cannot follow Redis for now: {}", MessageOf(status));
    } else {
      spdlog::info("the mirrors follow Redis again");
    }
  }
  Show();
  const auto holds_up = [](const auto& map) { return map.second.holds_up_start; };
  if (!started_)
    started_ = failing_ || (lsn_ && std::none_of(maps_.begin(), maps_.end(), holds_up));
  if (!status.ok()) redis::Pause(context, kPauseAfterFault).IgnoreError();
}

absl::Status Mirror::Step(const OpContext& context) {
  if (!lsn_) {
    const Clock::time_point as_of = Clock::now();
    ASSIGN_OR_RETURN(Follower::View view, follower_.Now(context));
    lsn_ = view.lsn;
    TakeView(std::move(view));
    for (auto& [id, map] : maps_) map.holds_up_start = map.state == MirrorState::kLoading;
    Show();
    NoteProgress({}, as_of);
    StartLoads();
    return absl::OkStatus();
  }

  std::vector<Mirrored*> joining;
  bool loading = !started_;
  for (auto& [id, map] : maps_) {
    if (map.load == nullptr) continue;
    if (!map.load->done) {
      loading |= map.state == MirrorState::kLoading;
    } else if (const absl::Status status = CatchUp(context, *map.load); status.ok()) {
      joining.push_back(&map);
    } else {
      Fail(map, status);
    }
  }
  Join(joining);
  Show();

  const Milliseconds heartbeat =
      std::min(loading ? kHeartbeatWhileLoading : kLongestHeartbeat, options_.max_staleness / 4);
  const Milliseconds wait = joining.empty() ? heartbeat : kNoWait;
  ASSIGN_OR_RETURN(Follower::Updates updates, follower_.Read(context, *lsn_, wait));
  TakeUpdates(updates, joining);
  Show();
  NoteProgress(updates.entries, updates.as_of);
  StartLoads();
  return absl::OkStatus();
}

// Takes a loaded copy at least as far as the others. It is never far behind them.
absl::Status Mirror::CatchUp(const OpContext& context, Load& load) const {
  RETURN_IF_ERROR(load.status);
  if (load.lsn.number >= lsn_.value_or(redis::Lsn()).number) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Follower::Updates updates, follower_.Read(context, load.lsn, kNoWait));
  for (const redis::Entry& entry : updates.entries) {
    for (const redis::MapWrites& writes : entry.maps) {
      if (writes.map_id != load.record.id) continue;
      const LocalMap::Change change{load.name, load.copy, writes.erases, writes.inserts};
      RETURN_IF_ERROR(ApplyToCopies(entry, {&change, 1}));
    }
  }
  load.lsn = updates.lsn;
  return absl::OkStatus();
}

// Those that are at the very LSN of the others follow the log with them from now on.
void Mirror::Join(std::vector<Mirrored*>& joining) {
  std::erase_if(joining, [&](Mirrored* map) {
    if (map->load->lsn != lsn_) return false;
    const std::shared_ptr<Load> load = std::exchange(map->load, nullptr);
    map->copy = std::move(load->copy);
    map->copy->published = true;
    map->state = MirrorState::kServing;
    map->pause = {};
    map->holds_up_start = false;
    changed_ = true;
    spdlog::info("mirroring map {}: {} rows, loaded in {:.2f} s", map->name, map->copy->Info().size,
                 std::chrono::duration<double>(load->took).count());
    return true;
  });
}

// The old names hold up to the first change to the catalogue, and the view's from the last. If
// copies are written in between, there are no names to read them by meanwhile.
void Mirror::TakeUpdates(Follower::Updates& updates, std::vector<Mirrored*>& joining) {
  const auto renames = [](const redis::Entry& entry) {
    return entry.kind == redis::Entry::Kind::kCatalog;
  };
  const auto take_view = [&] {
    std::erase_if(joining, [&](const Mirrored* map) {
      return std::none_of(
          updates.view->maps.begin(), updates.view->maps.end(), [&](const auto& named) {
            return named.second.id == map->record.id && Matches(options_.patterns, named.first);
          });
    });
    TakeView(*std::exchange(updates.view, std::nullopt));
    Show();
  };
  auto renamings_left = std::count_if(updates.entries.begin(), updates.entries.end(), renames);
  for (const redis::Entry& entry : updates.entries) {
    if (!renames(entry)) {
      Apply(entry);
    } else if (--renamings_left == 0) {
      take_view();
    } else {
      names_hold_ = false;
    }
    lsn_ = entry.lsn;
    Join(joining);
  }
  lsn_ = updates.lsn;
  if (updates.view) take_view();
  Join(joining);
  // The rest were either passed while there was no log to read, or come from a history that is
  // lost.
  for (Mirrored* const map : joining) {
    if (map->load->lsn.number >= updates.lsn.number) {
      Fail(*map, absl::AbortedError("Redis has lost writes that the copy has"));
    }
  }
}

void Mirror::TakeView(Follower::View view) {
  std::map<uint64_t, Mirrored> others = std::exchange(maps_, {});
  for (auto& [name, record] : view.maps) {
    if (!Matches(options_.patterns, name)) continue;
    // As a node, so that pointers to it stay good.
    if (auto known = others.extract(record.id)) {
      known.mapped().name = name;
      maps_.insert(std::move(known));
      continue;
    }
    const RowLayout layout = record.codec().layout();
    maps_[record.id] = {
        .name = name,
        .record = record,
        .least_row_bytes = static_cast<double>(layout.key_width + layout.value_width)};
  }
  for (auto& [id, map] : others) {
    if (map.load != nullptr) map.load->wanted = false;
    if (map.copy != nullptr) map.copy->published = false;
  }
  pipelines_ = std::move(view.pipelines);
  names_hold_ = changed_ = true;
}

void Mirror::Apply(const redis::Entry& entry) {
  std::vector<LocalMap::Change> changes;
  for (const redis::MapWrites& writes : entry.maps) {
    const auto map = maps_.find(writes.map_id);
    if (map == maps_.end() || map->second.copy == nullptr) continue;
    changes.push_back({map->second.name, map->second.copy, writes.erases, writes.inserts});
  }
  if (!changes.empty() && !names_hold_) {
    changed_ = true;
    Show();
  }
  for (absl::Status status; !(status = ApplyToCopies(entry, changes)).ok();) {
    // The largest goes, which leaves the most space for the rest.
    const auto largest =
        std::max_element(changes.begin(), changes.end(), [](const auto& left, const auto& right) {
          return left.map->row_bytes() < right.map->row_bytes();
        });
    Mirrored& map = maps_.at(largest->map->id());
    const MapInfo info = map.copy->Info();
    if (ReasonOf(status) == Reason::kStoreFull) {
      const auto added = static_cast<int64_t>(largest->inserts.keys.size());
      map.least_row_bytes = RowBytesWorthATry(
          FreeBytesOf(host_.memory) + static_cast<size_t>(info.bytes), info.size + added);
    }
    changes.erase(largest);
    Fail(map, status);
    // Before the others move on without it.
    Show();
  }
}

void Mirror::StartLoads() {
  const Clock::time_point now = Clock::now();
  for (auto& [id, map] : maps_) {
    if (map.copy != nullptr || map.load != nullptr || now < map.next_try) continue;
    map.load = std::make_shared<Load>();
    map.load->name = map.name;
    map.load->record = map.record;
    map.load->least_row_bytes = map.least_row_bytes;
    loader_.Submit([this, load = map.load] {
      const Clock::time_point start = Clock::now();
      load->status = Fill(*load);
      load->took = Clock::now() - start;
      load->done = true;
    });
  }
}

void Mirror::Fail(Mirrored& map, const absl::Status& cause) {
  map.pause =
      std::clamp<Clock::duration>(2 * map.pause, kLeastPauseBetweenLoads, kMostPauseBetweenLoads);
  if (const std::shared_ptr<Load> load = std::exchange(map.load, nullptr)) {
    map.least_row_bytes = load->least_row_bytes;
    // Pausing for as long as the load took keeps loads that always fail to half of the time.
    map.pause = std::max(map.pause, load->took);
  }
  const MirrorState state =
      ReasonOf(cause) == Reason::kStoreFull ? MirrorState::kTooLarge : MirrorState::kFailed;
  if (state != map.state) {
    spdlog::warn("reading map {} from Redis, since it cannot be mirrored for now: {}", map.name,
                 MessageOf(cause));
  }
  Drop(map, state);
  map.next_try = Clock::now() + map.pause;
  map.holds_up_start = false;
}

void Mirror::Drop(Mirrored& map, MirrorState state) {
  changed_ |= std::exchange(map.state, state) != state;
  if (map.copy == nullptr) return;
  std::exchange(map.copy, nullptr)->published = false;
  ++reloads_;
}

void Mirror::Show() {
  if (!std::exchange(changed_, false)) return;
  Shown shown{.pipelines = pipelines_, .holds = names_hold_};
  for (const auto& [id, map] : maps_) shown.maps[map.name] = {map.state, map.copy};
  Lock lock(shown_mutex_);
  ++renamings_;
  std::swap(shown_, shown);
}

}  // namespace tensorops
