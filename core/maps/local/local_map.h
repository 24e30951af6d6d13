#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/local/isolation.h"
#include "core/maps/local/journal.h"
#include "core/maps/table/table.h"
#include "core/maps/writer.h"

namespace tensorops {

// A map in this process's memory, whose writes go to a journal before anyone can see them.
class LocalMap final : public Map, public std::enable_shared_from_this<LocalMap> {
 public:
  // What the maps of one store share.
  struct Host {
    Journal& journal;
    Quota& memory;
    // Called around each write to the journal, on the writer's thread, with the space it takes.
    std::function<void(LocalMap&, size_t bytes)> before_write;
    std::function<void(LocalMap&)> after_write;
  };

  // A cursor, with what it takes to make a new snapshot from it.
  struct Cut {
    std::unique_ptr<MapCursor> cursor;
    uint64_t next_write;
    size_t wasted_bytes;
  };

  LocalMap(MapRecord record, const Host& host);

  const MapRecord& record() const override { return record_; }
  absl::StatusOr<MapInfo> Describe(const OpContext&) const override { return Info(); }
  size_t largest_value_bytes() const override { return table_.largest_value_bytes(); }
  std::optional<uint64_t> revision() const override { return visibility_.revision; }
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override;
  absl::Status Visit(OpContext& context, const Column& keys, std::span<const size_t> piece_ends,
                     ValueVisitor visit) const override;
  absl::StatusOr<size_t> Write(const OpContext&, const Mutation& mutation) override;
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext&) override;
  absl::StatusOr<Swept> Sweep(const OpContext&, int64_t cutoff, size_t rows) override;

  MapInfo Info() const;
  Cut TakeCut();
  Visibility& visibility() { return visibility_; }

  using Change = RowChangesOf<LocalMap>;
  // Runs `commit`, unless it has cause not to. No other write to the maps comes meanwhile.
  using ChangeGuard = absl::FunctionRef<absl::Status(absl::FunctionRef<absl::Status()> commit)>;
  // As MapWriter::ApplyChanges, for LocalMaps of one host, but the names are left to `guard`.
  static absl::Status ApplyChanges(std::span<const Change> changes, const StreamPlace& stream,
                                   ChangeGuard guard);
  static absl::Status ApplyChanges(std::span<const Change> changes, const StreamPlace& stream) {
    return ApplyChanges(changes, stream, [](auto commit) { return commit(); });
  }
  // A cursor for each of these different maps, all of one moment.
  static std::vector<std::unique_ptr<MapCursor>> ScanTogether(std::span<LocalMap* const> maps);

  // For filling a map that nobody else has yet. Neither is logged, and Restore knows no limit.
  absl::Status Load(const Rows& rows);
  void Restore(const Mutation& mutation);
  // Fills it with the rows of a map of the same host, spec, options and digest. The two share
  // memory until one writes to it. MAP_ABSENT if `source` has been written to.
  absl::Status ShareRowsOf(LocalMap& source);
  // Call it once the map is filled, and before anyone else has it.
  void Settle() { table_.PutInKeyOrder(); }
  // After Settle, while nobody else has either map: shares the memory in which they are equal.
  void ShareEqualPages(LocalMap& other);
  void set_next_write(uint64_t number);
  void set_position(uint64_t position) { visibility_.position = position; }

  // About the size of a snapshot with the map's rows.
  size_t row_bytes() const;
  // About what the journal holds for this map beyond that.
  size_t wasted_bytes() const { return wasted_bytes_; }
  // Once a snapshot made from `cut` has replaced all that came before.
  void ForgetWaste(const Cut& cut) { wasted_bytes_ -= cut.wasted_bytes; }

  // Whether the catalogue names this map. One that it does not is discarded with its last user.
  std::atomic<bool> published = false;

 private:
  class Cursor;
  class WriterLock;
  class JointChange;

  struct PendingWrite {
    // Null for a writer that needs the map to itself.
    const Mutation* mutation = nullptr;
    absl::StatusOr<size_t> result = size_t{0};
    bool done = false;
  };

  // One map's part of a write that is in the journal.
  struct LoggedPart {
    LocalMap& map;
    const Column& erases;
    const Rows& inserts;
    size_t logged_bytes;
  };

  // Joins the queue, and gives the writes that are the caller's to commit: none if another has
  // committed this one.
  std::vector<PendingWrite*> JoinWriters(PendingWrite& write);
  void LeaveWriters(size_t writes);
  std::unique_ptr<Cursor> NewCursor() ABSL_EXCLUSIVE_LOCKS_REQUIRED(apply_mutex_);
  uint64_t next_write();
  absl::Status Reserve(const Column& erases, const Rows& inserts, Table::Growth& growth);
  absl::Status ReserveBytes(size_t bytes);
  // Sets the reservation to what the table takes now.
  void UpdateReservation() { memory_.Resize(table_.unshared_bytes()); }
  static size_t MakeVisible(std::span<const LoggedPart> parts, uint64_t position);
  void Commit(std::span<PendingWrite* const> group);

  const MapRecord record_;
  const RowLayout layout_;
  const Host& host_;

  // Writers queue here. The first leads: it commits the plain writes behind it as well, with a
  // single sync. Whoever needs several maps becomes their writer in the order of their addresses.
  Mutex queue_mutex_;
  Condition group_done_;
  std::deque<PendingWrite*> queue_ ABSL_GUARDED_BY(queue_mutex_);

  // The leader is the table's writer. It holds this while it applies writes, but not while it waits
  // for the disk, so that a snapshot falls between writes and does not wait for a sync.
  Mutex apply_mutex_;
  uint64_t next_write_ ABSL_GUARDED_BY(apply_mutex_) = 0;
  // Whether `next_write_` is past zero, for readers who must not wait for the writer.
  std::atomic<bool> written_ = false;
  Reservation memory_;
  Table table_;
  std::atomic<size_t> wasted_bytes_ = 0;
  Visibility visibility_;

  // The leader's. The rows that this pass of Sweep has yet to look at, and the oldest it has kept.
  size_t unswept_rows_ = 0;
  std::optional<int64_t> oldest_kept_;
};

// About the size of `rows` as one record of a journal.
size_t StoredBytes(const Rows& rows);

}  // namespace tensorops
