#include "core/maps/redis/scans.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/copier.h"
#include "core/maps/rows/write_times.h"
#include "core/maps/table/table.h"
#include "core/tensor/builder.h"

namespace tensorops::redis {
namespace {

// What a table spends on a row beside its cells, roughly.
constexpr size_t kIndexBytesPerRow = 24;

absl::Status NoMemoryToScan(const Reservation& memory) {
  return Error(Reason::kStoreFull,
               "the maps that are being exported, copied or backed up need more than {} bytes of "
               "this server's memory (--max-map-bytes)",
               memory.quota().limit());
}

// Counts what a string costs to carry beside its text, so that a piece of short ones stays small.
size_t Weight(const Column& column, size_t row) {
  return column[row].size() + (column.width() == kVariableWidth ? 2 * sizeof(Blob) : 0);
}

// It lists the keys first, because callers are told the number of rows in advance, and because a
// position of HSCAN means nothing once its shard has moved to another node.
class ListedCursor final : public MapCursor {
 public:
  ListedCursor(std::shared_ptr<const RedisMap> map, MapInfo info, const MapState& state)
      : map_(std::move(map)),
        memory_(map_->host().memory),
        info_(std::move(info)),
        pin_(map_->host().log.repair(), map_->id(), state.shards) {}

  // Of the rows that are live at `now`. If rows expire, only their values can tell.
  absl::Status ListKeys(const OpContext& context, absl::Time now) {
    const std::optional<int64_t> cutoff = ExpiryCutoff(record().options, now);
    info_.size = 0;
    for (size_t shard = 0; shard < kShardCount;) {
      // With a pin of its own, so that values are rewound only if the shard has been written.
      Pin listing = pin_;
      ASSIGN_OR_RETURN(Column keys, map_->shards().Keys(context, shard, listing));
      if (!cutoff) RETURN_IF_ERROR(Keep(keys));
      while (cutoff && keys.size() != 0) {
        ASSIGN_OR_RETURN(const Rows rows, map_->shards().Fetch(context, keys, pin_));
        std::vector<size_t> live;
        for (size_t row = 0; row < rows.keys.size(); ++row) {
          if (WriteTimeOf(rows.values[row]) > *cutoff) live.push_back(row);
        }
        if (!live.empty()) RETURN_IF_ERROR(Keep(Gather(rows.keys, live)));
      }
    }
    return absl::OkStatus();
  }

  const MapRecord& record() const override { return map_->record(); }
  const MapInfo& info() const override { return info_; }

  absl::StatusOr<Rows> Next(const OpContext& context, size_t bytes, Parts parts) override {
    if (keys_.empty()) return Rows();
    Column& keys = keys_.front();
    const bool with_values = parts == Parts::kKeysAndValues;
    if (!with_values) {
      values_ = {};
    } else if (values_.size() == 0) {
      Column rest = keys;
      ASSIGN_OR_RETURN(const Rows fetched, map_->shards().Fetch(context, rest, pin_));
      if (fetched.keys.size() + rest.size() != keys.size()) {
        return absl::AbortedError(
            "a row expired while the map was being read from Redis without a copy "
            "(--max-map-bytes); try again");
      }
      values_ = fetched.values;
    }
    const size_t count = RowsWithin(bytes, (with_values ? values_ : keys).size(), [&](size_t row) {
      return Weight(keys, row) + (with_values ? Weight(values_, row) : 0);
    });
    Rows rows{keys.Slice(0, count)};
    if (with_values) {
      rows.values = values_.Slice(0, count);
      values_ = DropFront(values_, count);
    }
    keys = DropFront(keys, count);
    if (keys.size() == 0) keys_.pop_front();
    return rows;
  }

 private:
  absl::Status Keep(const Column& keys) {
    if (!memory_.TryGrow(keys.cells().bytes().size() + TextBytes(keys.cells()))) {
      return NoMemoryToScan(memory_);
    }
    info_.size += static_cast<int64_t>(keys.size());
    if (keys.size() != 0) keys_.push_back(keys);
    return absl::OkStatus();
  }

  const std::shared_ptr<const RedisMap> map_;
  Reservation memory_;
  MapInfo info_;
  Pin pin_;
  // What is left, in the parts in which it was listed, and the values that have been fetched for
  // the first of them.
  std::deque<Column> keys_;
  Column values_;
};

// Over a copy of a map in memory, which is written to until Freeze, and read after that.
class CopiedCursor final : public MapCursor {
 public:
  // Null if a map like `info` is too large.
  static std::unique_ptr<CopiedCursor> IfItFits(const RedisMap& map, const MapInfo& info) {
    const RowLayout layout = map.shards().layout();
    const bool fixed = layout.key_width != kVariableWidth && layout.value_width != kVariableWidth;
    const size_t bytes = fixed ? static_cast<size_t>(info.size) *
                                     (layout.key_width + layout.value_width + kIndexBytesPerRow)
                               : static_cast<size_t>(info.bytes);
    Quota& memory = map.host().memory;
    if (memory.used() + 2 * bytes > memory.limit()) return nullptr;
    auto cursor = std::make_unique<CopiedCursor>(map.record(), memory);
    return cursor->memory_.TryGrow(bytes) ? std::move(cursor) : nullptr;
  }

  CopiedCursor(MapRecord record, Quota& memory)
      : record_(std::move(record)), memory_(memory), table_(record_.codec().layout(), memory) {}

  Copier::Sink sink() {
    return [this](const Mutation& mutation) {
      if (mutation.kind == Mutation::Kind::kErase) {
        table_.Erase(mutation.rows.keys);
      } else {
        table_.Insert(mutation.rows);
      }
      const size_t bytes = table_.bytes();
      return bytes <= memory_.size() || memory_.TryGrow(bytes - memory_.size())
                 ? absl::OkStatus()
                 : NoMemoryToScan(memory_);
    };
  }

  // With the rows that are live at `now`.
  void Freeze(MapInfo info, absl::Time now) {
    info_ = std::move(info);
    info_.size = static_cast<int64_t>(table_.size());
    rows_.emplace(table_.Snapshot());
    if (const std::optional<int64_t> cutoff = ExpiryCutoff(record_.options, now)) {
      info_.size = static_cast<int64_t>(rows_->DropExpired(*cutoff));
    }
  }

  const MapRecord& record() const override { return record_; }
  const MapInfo& info() const override { return info_; }
  absl::StatusOr<Rows> Next(const OpContext& /*context*/, size_t bytes, Parts parts) override {
    return rows_->Next(bytes, parts);
  }

 private:
  const MapRecord record_;
  Reservation memory_;
  Table table_;
  MapInfo info_;
  std::optional<TableSnapshot> rows_;
};

// `info` may be from another moment than `state`.
MapInfo InfoAt(MapInfo info, const MapState& state) {
  info.position = state.position;
  if (state.shards != ShardLsns()) info.digest.clear();
  return info;
}

// Makes cursors of one moment, in two steps: copy some maps, which follow the log from then on; and
// then choose the moment. Maps without a copy are read in place as of that moment, so nothing that
// happens meanwhile makes it start again.
class Scanner {
 public:
  explicit Scanner(const RedisMap::Host& host) : copier_(host) {}

  // A map that has never been written, and whose rows do not expire, is unlikely to need a copy.
  static bool WorthCopying(const MapRecord& record, const MapState& state) {
    return state.shards != ShardLsns() || record.options.time_to_live;
  }

  absl::Status CopyIfItFits(const OpContext& context, const RedisMap& map) {
    ASSIGN_OR_RETURN(MapInfo info, map.Describe(context));
    std::unique_ptr<CopiedCursor> cursor = CopiedCursor::IfItFits(map, info);
    if (cursor == nullptr) return absl::OkStatus();
    const Copy& copy = copies_[map.id()] = {std::move(info), std::move(cursor)};
    return copier_.Add(context, map, copy.cursor->sink());
  }

  // Once, after the last copy. `head` is the log's at the chosen moment.
  absl::Status StopAt(const OpContext& context, Lsn head) {
    time_ = absl::Now();
    return copier_.CatchUp(context, head);
  }

  // `state` is the map's at that moment.
  absl::StatusOr<std::unique_ptr<MapCursor>> CursorFor(const OpContext& context,
                                                       std::shared_ptr<const RedisMap> map,
                                                       const MapState& state) {
    if (auto copy = copies_.extract(map->id())) {
      copy.mapped().cursor->Freeze(InfoAt(copy.mapped().info, state), time_);
      return std::move(copy.mapped().cursor);
    }
    ASSIGN_OR_RETURN(const MapInfo info, map->Describe(context));
    auto cursor = std::make_unique<ListedCursor>(std::move(map), InfoAt(info, state), state);
    RETURN_IF_ERROR(cursor->ListKeys(context, time_));
    return cursor;
  }

 private:
  struct Copy {
    MapInfo info;
    std::unique_ptr<CopiedCursor> cursor;
  };

  std::map<uint64_t, Copy> copies_;
  Copier copier_;
  absl::Time time_;
};

// A handle renews its map's lease. So all are made at once: a map that is deleted or replaced
// before it is read would otherwise lose its rows.
std::map<std::string, std::shared_ptr<const RedisMap>> HoldAll(const Catalog::Moment& now,
                                                               const RedisMap::Host& host) {
  std::map<std::string, std::shared_ptr<const RedisMap>> maps;
  for (const auto& [name, record] : now.maps) maps[name] = std::make_shared<RedisMap>(record, host);
  return maps;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MapCursor>> ScanMap(const OpContext& context,
                                                   std::shared_ptr<const RedisMap> map) {
  const Catalog& catalog = map->host().catalog;
  const uint64_t id = map->id();
  Scanner scanner(map->host());
  ASSIGN_OR_RETURN(const MapState first, catalog.StateOf(context, id));
  if (Scanner::WorthCopying(map->record(), first)) {
    RETURN_IF_ERROR(scanner.CopyIfItFits(context, *map));
  }
  ASSIGN_OR_RETURN(const Catalog::States now, catalog.StatesOf(context, {&id, 1}));
  RETURN_IF_ERROR(scanner.StopAt(context, now.head));
  return scanner.CursorFor(context, std::move(map), now.maps.front());
}

absl::StatusOr<StoreSnapshot> ScanEveryMap(const OpContext& context, const RedisMap::Host& host) {
  Scanner scanner(host);
  ASSIGN_OR_RETURN(const Catalog::Moment first, host.catalog.List(context));
  for (const auto& [name, map] : HoldAll(first, host)) {
    if (!Scanner::WorthCopying(map->record(), first.StateOf(map->id()))) continue;
    RETURN_IF_ERROR(scanner.CopyIfItFits(context, *map));
  }
  ASSIGN_OR_RETURN(const Catalog::Moment now, host.catalog.Now(context));
  const auto maps = HoldAll(now, host);
  RETURN_IF_ERROR(scanner.StopAt(context, now.head));
  StoreSnapshot snapshot{.pipelines = {now.published, &now.published->pipelines},
                         .tables = {now.published, &now.published->tables}};
  for (const auto& [name, map] : maps) {
    ASSIGN_OR_RETURN(snapshot.maps[name], scanner.CursorFor(context, map, now.StateOf(map->id())));
  }
  return snapshot;
}

}  // namespace tensorops::redis
