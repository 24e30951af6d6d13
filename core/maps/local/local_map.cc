#include "core/maps/local/local_map.h"

#include <absl/container/inlined_vector.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/rows/write_times.h"

namespace tensorops {
namespace {

// A record gives each cell of variable width a length.
size_t LengthBytes(size_t cells, size_t width) {
  return width == kVariableWidth ? cells * sizeof(uint32_t) : 0;
}

// The space that a writer has waited for can go to a checkpoint or to another writer before it is
// used.
absl::Status RetryIfFull(absl::FunctionRef<void()> await_space,
                         absl::FunctionRef<absl::Status()> log) {
  constexpr int kTries = 4;
  absl::Status status = log();
  for (int tries = 1; tries < kTries && ReasonOf(status) == Reason::kStoreFull; ++tries) {
    await_space();
    status = log();
  }
  return status;
}

}  // namespace

class LocalMap::Cursor final : public MapCursor {
 public:
  Cursor(std::shared_ptr<const Map> map, MapInfo info, TableSnapshot snapshot)
      : map_(std::move(map)), info_(std::move(info)), snapshot_(std::move(snapshot)) {}

  const MapRecord& record() const override { return map_->record(); }
  const MapInfo& info() const override { return info_; }
  absl::StatusOr<Rows> Next(const OpContext&, size_t bytes, Parts parts) override {
    return snapshot_.Next(bytes, parts);
  }

  // Reads every row, so it is not for under a lock.
  void DropExpired(absl::Time now) {
    if (const std::optional<int64_t> cutoff = ExpiryCutoff(record().options, now)) {
      info_.size = static_cast<int64_t>(snapshot_.DropExpired(*cutoff));
    }
  }

 private:
  // Keeps the shared pages counted against the store's limit, even if the map is deleted.
  const std::shared_ptr<const Map> map_;
  MapInfo info_;
  TableSnapshot snapshot_;
};

size_t StoredBytes(const Rows& rows) {
  constexpr size_t kRecordOverhead = 40;
  size_t bytes = kRecordOverhead;
  for (const Column* column : {&rows.keys, &rows.values}) {
    bytes += column->bytes() + LengthBytes(column->size(), column->width());
  }
  return bytes;
}

LocalMap::LocalMap(MapRecord record, const Host& host)
    : record_(std::move(record)),
      layout_(record_.codec().layout()),
      host_(host),
      memory_(host.memory),
      table_(layout_, host.memory) {
  UpdateReservation();
}

MapInfo LocalMap::Info() const {
  MapInfo info = record_.Info();
  info.size = static_cast<int64_t>(table_.size());
  info.bytes = static_cast<int64_t>(table_.bytes());
  if (!written_) info.digest = record_.digest;
  info.position = visibility_.position;
  return info;
}

size_t LocalMap::row_bytes() const {
  return table_.cell_bytes() + LengthBytes(table_.size(), layout_.key_width) +
         LengthBytes(table_.size(), layout_.value_width);
}

absl::Status LocalMap::Lookup(OpContext& context, const Column& keys,
                              const LookupOutput& output) const {
  return context.ForRanges(keys.size(), table_.lookup_grain(), [&](size_t begin, size_t end) {
    table_.Lookup(keys, begin, end, output);
  });
}

absl::Status LocalMap::Visit(OpContext& context, const Column& keys,
                             std::span<const size_t> piece_ends, ValueVisitor visit) const {
  const size_t grain = table_.lookup_grain();
  std::atomic<bool> abandoned = false;
  RETURN_IF_ERROR(context.ForRanges(piece_ends.size(), 1, [&](size_t piece, size_t) {
    const size_t end = piece_ends[piece];
    for (size_t begin = piece == 0 ? 0 : piece_ends[piece - 1]; begin < end && !abandoned;
         begin += grain) {
      table_.Visit(keys, begin, std::min(end, begin + grain), visit);
      // A piece can be of any length.
      if (begin + grain < end && !context.CheckWanted().ok()) abandoned = true;
    }
  }));
  return abandoned ? context.WhyAbandoned() : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<MapCursor>> LocalMap::Scan(const OpContext&) {
  return std::move(ScanTogether(std::array{this}).front());
}

LocalMap::Cut LocalMap::TakeCut() {
  Lock lock(apply_mutex_);
  return {NewCursor(), next_write_, wasted_bytes_};
}

std::unique_ptr<LocalMap::Cursor> LocalMap::NewCursor() {
  return std::make_unique<Cursor>(shared_from_this(), Info(), table_.Snapshot());
}

std::vector<std::unique_ptr<MapCursor>> LocalMap::ScanTogether(std::span<LocalMap* const> maps)
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::vector<LocalMap*> in_order(maps.begin(), maps.end());
  std::sort(in_order.begin(), in_order.end(), std::less());
  std::deque<Lock<Mutex>> locks;
  for (LocalMap* const map : in_order) locks.emplace_back(map->apply_mutex_);
  std::vector<std::unique_ptr<Cursor>> cursors;
  cursors.reserve(maps.size());
  for (LocalMap* const map : maps) cursors.push_back(map->NewCursor());
  locks.clear();
  const absl::Time now = absl::Now();
  for (const auto& cursor : cursors) cursor->DropExpired(now);
  return {std::move_iterator(cursors.begin()), std::move_iterator(cursors.end())};
}

absl::Status LocalMap::Load(const Rows& rows) {
  Table::Growth growth;
  RETURN_IF_ERROR(Reserve({}, rows, growth));
  Restore({Mutation::Kind::kInsert, rows});
  return absl::OkStatus();
}

void LocalMap::Restore(const Mutation& mutation) {
  const size_t before = row_bytes();
  if (mutation.kind == Mutation::Kind::kErase) {
    table_.Erase(mutation.rows.keys);
  } else {
    table_.Insert(mutation.rows);
  }
  wasted_bytes_ += StoredBytes(mutation.rows) + before - row_bytes();
  UpdateReservation();
}

void LocalMap::set_next_write(uint64_t number) {
  Lock lock(apply_mutex_);
  next_write_ = number;
  written_ = number != 0;
}

uint64_t LocalMap::next_write() {
  Lock lock(apply_mutex_);
  return next_write_;
}

std::vector<LocalMap::PendingWrite*> LocalMap::JoinWriters(PendingWrite& write) {
  Lock lock(queue_mutex_);
  queue_.push_back(&write);
  while (!write.done && queue_.front() != &write) group_done_.Wait(queue_mutex_);
  if (write.done) return {};
  const auto alone = [](const PendingWrite* one) { return one->mutation == nullptr; };
  if (alone(&write)) return {&write};
  return {queue_.begin(), std::find_if(queue_.begin(), queue_.end(), alone)};
}

void LocalMap::LeaveWriters(size_t writes) {
  {
    Lock lock(queue_mutex_);
    for (; writes != 0; --writes, queue_.pop_front()) queue_.front()->done = true;
  }
  group_done_.WakeAll();
  host_.after_write(*this);
}

// Makes its owner the map's one writer.
class LocalMap::WriterLock {
 public:
  explicit WriterLock(LocalMap& map) : map_(map) { map_.JoinWriters(write_); }
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock() { map_.LeaveWriters(1); }

 private:
  LocalMap& map_;
  PendingWrite write_;
};

absl::Status LocalMap::ShareRowsOf(LocalMap& source) {
  const WriterLock lock(source);
  if (source.written_) return NoMapWithDigest(source.id(), record_.digest);
  RETURN_IF_ERROR(ReserveBytes(source.table_.BytesBesidePages()));
  table_.ShareRowsOf(source.table_);
  source.UpdateReservation();
  UpdateReservation();
  return absl::OkStatus();
}

void LocalMap::ShareEqualPages(LocalMap& other) {
  if (spec() != other.spec() || record_.options != other.record_.options) return;
  table_.ShareEqualPages(other.table_);
  other.UpdateReservation();
  UpdateReservation();
}

absl::StatusOr<size_t> LocalMap::Write(const OpContext&, const Mutation& mutation) {
  if (mutation.rows.keys.size() == 0) return 0;
  PendingWrite write{&mutation};
  if (const std::vector<PendingWrite*> group = JoinWriters(write); !group.empty()) {
    Commit(group);
    LeaveWriters(group.size());
  }
  return write.result;
}

absl::StatusOr<Swept> LocalMap::Sweep(const OpContext&, int64_t cutoff, size_t rows) {
  const WriterLock lock(*this);
  const size_t end = unswept_rows_ == 0 ? table_.size() : std::min(unswept_rows_, table_.size());
  const size_t begin = end - std::min(end, std::max<size_t>(rows, 1));
  const auto expired = [&](std::string_view value) {
    const auto written = WriteTimeOf(value);
    if (written > cutoff) oldest_kept_ = std::min(written, oldest_kept_.value_or(written));
    return written <= cutoff;
  };
  const Mutation erase{Mutation::Kind::kErase, {table_.KeysWhere(begin, end, expired)}};
  Swept swept{.pass_ended = begin == 0};
  if (erase.rows.keys.size() != 0) {
    PendingWrite write{&erase};
    Commit(std::array{&write});
    ASSIGN_OR_RETURN(swept.erased, write.result);
  }
  unswept_rows_ = begin;
  if (swept.pass_ended) swept.oldest_kept = std::exchange(oldest_kept_, std::nullopt);
  return swept;
}

// Adds a write to `growth`, and makes the map's reservation cover it all. An erase needs memory
// only to copy pages that another map shares.
absl::Status LocalMap::Reserve(const Column& erases, const Rows& inserts, Table::Growth& growth) {
  Table::Growth total = growth;
  table_.AddErases(erases, total);
  table_.AddGrowth(inserts, total);
  if (table_.size() + total.rows > RowIndex::kMaxRows) {
    return Error(Reason::kStoreFull, "a map holds at most {} rows", RowIndex::kMaxRows);
  }
  // Copies for snapshots may take the store past its limit, but not on and on.
  if (inserts.keys.size() != 0 && total.copies_pages &&
      host_.memory.used() > host_.memory.limit()) {
    return Error(Reason::kStoreFull,
                 "with the old rows that exports still hold, maps take {} of {} bytes "
                 "(--max-map-bytes); write again when the exports have ended",
                 host_.memory.used(), host_.memory.limit());
  }
  RETURN_IF_ERROR(ReserveBytes(table_.unshared_bytes() + table_.BytesFor(total) - memory_.size()));
  growth = std::move(total);
  return absl::OkStatus();
}

absl::Status LocalMap::ReserveBytes(size_t bytes) {
  if (memory_.TryGrow(bytes)) return absl::OkStatus();
  return Error(Reason::kStoreFull,
               "the write needs {} more bytes, but maps and imports already take {} of {} "
               "(--max-map-bytes)",
               bytes, host_.memory.used(), host_.memory.limit());
}

// The one way in which a write becomes visible, to readers and snapshots alike. The caller is the
// writer of the maps, which are in the order of their addresses. Gives the number of keys erased.
size_t LocalMap::MakeVisible(std::span<const LoggedPart> parts,
                             uint64_t position) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::deque<Lock<Mutex>> no_snapshots;
  absl::InlinedVector<Visibility*, 1> visibilities;
  absl::InlinedVector<size_t, 1> row_bytes;
  for (const LoggedPart& part : parts) {
    no_snapshots.emplace_back(part.map.apply_mutex_);
    visibilities.push_back(&part.map.visibility_);
    row_bytes.push_back(part.map.row_bytes());
  }
  for (const LoggedPart& part : parts) {
    part.map.table_.PrepareChange(part.erases, part.inserts.keys);
  }
  size_t erased = 0;
  {
    const ChangeWindow window(visibilities);
    for (const LoggedPart& part : parts) {
      if (part.map.next_write_ == 0) part.map.written_ = true;
      erased += part.map.table_.Change(part.erases, part.inserts);
      if (position != 0) part.map.visibility_.position = position;
    }
  }
  for (auto* before = row_bytes.begin(); const LoggedPart& part : parts) {
    part.map.table_.Tidy();
    part.map.wasted_bytes_ += part.logged_bytes + *before++ - part.map.row_bytes();
    ++part.map.next_write_;
  }
  return erased;
}

// Whatever can refuse a write comes before the journal, so that a logged write always applies.
void LocalMap::Commit(std::span<PendingWrite* const> group) {
  size_t bytes = 0;
  for (const PendingWrite* write : group) bytes += StoredBytes(write->mutation->rows);
  const auto await_space = [&] { host_.before_write(*this, kCopiesOfALoggedWrite * bytes); };
  await_space();

  std::vector<const Mutation*> accepted;
  Table::Growth growth;
  for (PendingWrite* write : group) {
    const Mutation& mutation = *write->mutation;
    const absl::Status reserved = mutation.kind == Mutation::Kind::kErase
                                      ? Reserve(mutation.rows.keys, {}, growth)
                                      : Reserve({}, mutation.rows, growth);
    if (reserved.ok()) {
      accepted.push_back(&mutation);
    } else {
      write->result = reserved;
    }
  }
  if (accepted.empty()) return;

  const absl::Status logged =
      RetryIfFull(await_space, [&] { return host_.journal.Append(id(), next_write(), accepted); });
  if (ReasonOf(logged) == Reason::kStoreFull && accepted.size() > 1) {
    // Erases and small inserts must not be refused for the company that they happened to have.
    UpdateReservation();
    for (PendingWrite* write : group) {
      if (write->result.ok()) Commit({&write, 1});
    }
    return;
  }

  const Rows none;
  for (PendingWrite* write : group) {
    if (!write->result.ok()) continue;
    if (!logged.ok()) {
      write->result = logged;
      continue;
    }
    const Rows& rows = write->mutation->rows;
    const bool erase = write->mutation->kind == Mutation::Kind::kErase;
    const LoggedPart part{*this, (erase ? rows : none).keys, erase ? none : rows,
                          StoredBytes(rows)};
    write->result = MakeVisible({&part, 1}, 0);
  }
  UpdateReservation();
}

// One ApplyChanges. It is the writer of all its maps for as long as it lasts.
class LocalMap::JointChange {
 public:
  explicit JointChange(std::span<const Change> changes) {
    for (const Change& rows : changes) parts_.push_back(&rows);
    std::sort(parts_.begin(), parts_.end(),
              [](const Change* left, const Change* right) { return left->map < right->map; });
    for (const Change* part : parts_) writer_locks_.emplace_back(*part->map);
  }

  void AwaitSpace() const {
    size_t bytes = 0;
    for (const Change* part : parts_) bytes += LoggedBytes(*part);
    for (const Change* part : parts_) {
      part->map->host_.before_write(*part->map, kCopiesOfALoggedWrite * bytes);
    }
  }

  absl::Status Commit(const StreamPlace& stream) {
    if (stream.position == 0) {
      std::erase_if(parts_, [](const Change* part) {
        return part->erases.size() == 0 && part->inserts.keys.size() == 0;
      });
    }
    if (parts_.empty()) return absl::OkStatus();
    absl::Status status = ReserveAndLog(stream.position);
    if (status.ok()) MakeVisible(LoggedParts(), stream.position);
    for (const Change* part : parts_) part->map->UpdateReservation();
    return status;
  }

 private:
  size_t LoggedBytes(const Change& part) const {
    return StoredBytes({part.erases}) + StoredBytes(part.inserts) +
           parts_.size() * sizeof(WriteAddress);
  }

  absl::Status ReserveAndLog(uint64_t position) const {
    std::vector<LoggedChange> logged;
    logged.reserve(parts_.size());
    for (const Change* part : parts_) {
      LocalMap& map = *part->map;
      Table::Growth growth;
      RETURN_IF_ERROR(map.Reserve(part->erases, part->inserts, growth));
      logged.push_back({{map.id(), map.next_write()}, part->erases, part->inserts});
    }
    return parts_.front()->map->host_.journal.AppendChanges(logged, position);
  }

  std::vector<LoggedPart> LoggedParts() const {
    std::vector<LoggedPart> logged;
    logged.reserve(parts_.size());
    for (const Change* part : parts_) {
      logged.push_back({*part->map, part->erases, part->inserts, LoggedBytes(*part)});
    }
    return logged;
  }

  // In the order of their maps' addresses.
  std::vector<const Change*> parts_;
  std::deque<WriterLock> writer_locks_;
};

absl::Status LocalMap::ApplyChanges(std::span<const Change> changes, const StreamPlace& stream,
                                    ChangeGuard guard) {
  JointChange change(changes);
  change.AwaitSpace();
  const auto commit = [&] {
    for (const Change& part : changes) {
      RETURN_IF_ERROR(CheckPosition(part.name, part.map->visibility_.position, stream));
    }
    return change.Commit(stream);
  };
  return RetryIfFull([&] { change.AwaitSpace(); }, [&] { return guard(commit); });
}

}  // namespace tensorops
