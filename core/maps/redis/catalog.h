#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/catalog_edits.h"
#include "core/maps/redis/entry.h"
#include "core/maps/redis/high_water_marks.h"
#include "core/maps/redis/options.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// What changes about a map, besides its rows.
struct MapState {
  static absl::StatusOr<MapState> From(std::string_view text);

  uint64_t position = 0;
  // The last entry for each shard.
  ShardLsns shards = {};
};

// Of one length, so that scripts, whose numbers are doubles, can compare positions as text.
std::string PositionText(uint64_t position);
// For the LSN of a new entry.
std::string NewToken();
absl::Status UnexpectedReply();

// What each name stands for, which maps have rows but no name, the tables and the published
// pipelines. It is one Redis hash, so each read or change of it is atomic. Changes wait for a
// replica. Every call refuses a format that it does not know. Thread-safe.
class Catalog {
 public:
  // Names that are in use.
  using Entries = CatalogContents::Named;

  // The tables, the published pipelines, and the records of the maps that those bind by id. They
  // are current for as long as Redis has the same stamp.
  struct Published {
    // For one of the pipelines' bindings by id.
    absl::StatusOr<const MapRecord*> RecordOf(const MapBinding& map) const;

    // Random, and new with each change to a pipeline or a table. Empty before the first.
    std::string stamp = {};
    PipelineRecords pipelines = {};
    TableRecords tables = {};
    // Each name that a version binds by id is in one of these two.
    Entries maps = {};
    std::map<std::string, absl::Status> unreadable = {};
  };

  // The named and the staged maps. They are current for as long as Redis gives the same mark.
  struct Listing {
    // Takes in one field of the hash. An empty value stands for an absent field.
    absl::Status Set(std::string_view field, std::string_view value);

    // Without the tables and pipelines.
    CatalogContents contents = {};
    // That of Published, at the same moment.
    std::string stamp = {};
    std::string mark = {};
  };

  struct Reading {
    CatalogContents contents;
    std::string stamp;
  };

  struct Found {
    MapRecord record;
    MapState state;
  };

  struct States {
    // One for each id.
    std::vector<MapState> maps;
    // The log's last entry, or zero if there is no log.
    Lsn head;
    std::string stamp;
  };

  // All at one moment.
  struct Moment {
    const MapState& StateOf(uint64_t map_id) const;

    Entries maps;
    std::map<uint64_t, MapState> states = {};
    std::shared_ptr<const Published> published = {};
    Lsn head = {};
    // When the log's era began, by its node's clock, and the size of its entries.
    uint64_t era = 0;
    size_t era_bytes = 0;
    // The number of the last entry that has been dropped.
    uint64_t trimmed = 0;
  };

  // Which keys a script names. While a slot moves, Redis runs none that names an absent key beside
  // a present one.
  enum class Keys { kAlone, kWithLog };

  // `cluster` and `options` must outlive the catalogue.
  Catalog(Cluster& cluster, const RedisOptions& options) : cluster_(cluster), options_(options) {}

  // One for each name, at one moment. None for a name that is unused.
  absl::StatusOr<std::vector<std::optional<Found>>> Find(const OpContext& context,
                                                         std::span<const std::string> names) const;
  absl::StatusOr<States> StatesOf(const OpContext& context, std::span<const uint64_t> ids) const;
  absl::StatusOr<MapState> StateOf(const OpContext& context, uint64_t id) const;
  absl::StatusOr<Lsn> Head(const OpContext& context) const;
  absl::StatusOr<Moment> Now(const OpContext& context) const;
  // Without the pipelines, so that none of their records can make it fail.
  absl::StatusOr<Moment> List(const OpContext& context) const;
  // One small read, unless another server has changed the catalogue since the last call.
  absl::StatusOr<std::shared_ptr<const Listing>> ReadMaps(const OpContext& context) const;

  // What was last read, which may be out of date. It never waits.
  std::shared_ptr<const Published> LastPublished() const;
  // The published pipelines as of that stamp, or a later one.
  absl::StatusOr<std::shared_ptr<const Published>> PipelinesAt(const OpContext& context,
                                                               std::string_view stamp) const;
  // One small read, unless the pipelines have changed since the last call.
  absl::StatusOr<std::shared_ptr<const Published>> Pipelines(const OpContext& context) const;
  // What Change would show its edit.
  absl::StatusOr<Reading> Read(const OpContext& context, std::span<const std::string> names) const;
  // STORE_FULL if no further user map may be added beside the maps that `pipelines` own.
  absl::Status CheckMapLimit(const OpContext& context, const PipelineRecords& pipelines) const;

  // Must come before the map's shards, so that they are never unaccounted for. Starts its lease.
  absl::Status AnnounceImport(const OpContext& context, uint64_t map_id);

  // As MapWriter::Change, but `edit` may also add an announced import. A map that it drops is left
  // to its lease.
  //
  // A caller who repeats a swap undoes it, so a change that has been made fails only if `context`
  // does, or if Redis cannot be asked about it for half a lease.
  //
  // `positions` are those of the imports that it adds, by id.
  absl::Status Change(const OpContext& context, std::span<const std::string> names,
                      CatalogEdit edit, const std::map<uint64_t, uint64_t>& positions = {});

  // Makes `task` this server's for `length`, unless it is another's. If so, gives the time by the
  // clock that leases go by.
  absl::StatusOr<std::optional<uint64_t>> TryLease(const OpContext& context, std::string_view task,
                                                   Milliseconds length);

  // Warns if Redis has lost changes that this server has seen, and stores again the highest version
  // numbers that it has seen, so that no server issues one of them twice.
  absl::Status CheckForLostChanges(const OpContext& context);

  // Renews the leases of `in_use`. Gives the maps that have neither a name nor a lease, which from
  // now on can never get a name, and whose shards are to be removed.
  absl::StatusOr<std::vector<uint64_t>> Sweep(const OpContext& context,
                                              std::span<const uint64_t> in_use);
  // For a map that Sweep gave, once its shards are gone.
  absl::Status Forget(const OpContext& context, uint64_t map_id);

  // A script on the catalogue, after the prelude in catalog.cc, to which arguments can be added.
  // Its reply has the format, which RunScript checks, and a result.
  Command Script(std::string_view body, Keys keys = Keys::kAlone, int version = 1) const;
  absl::StatusOr<Reply> RunScript(const OpContext& context, const Command& script, Ack ack);

  // For an entry of this server's, whose script was sent at `sent`.
  void NoteWritten(Lsn lsn, Clock::time_point sent);
  // The latest such entry, and a time by which all of them were made.
  std::pair<Lsn, Clock::time_point> last_written() const;

 private:
  struct Edit;
  class Fields;
  // Whether edits get an entry in the log.
  enum class Notice { kNone, kIfLogExists };

  absl::StatusOr<Reply> ReadFields(const OpContext& context, std::string_view prefix,
                                   std::span<const std::string> names,
                                   std::initializer_list<std::string_view> last = {}) const;
  absl::StatusOr<std::shared_ptr<const Published>> ObserveProgress(const OpContext& context) const;
  // The ids that `names` had when this server last read them, or zero.
  std::vector<uint64_t> LastIds(std::span<const std::string> names) const;
  void NoteId(const std::string& name, uint64_t id) const;
  absl::Status AcceptFormat(const redisReply& format) const;
  absl::StatusOr<Fields> ReadAll(const OpContext& context,
                                 std::shared_ptr<const Published>& published) const;
  void Remember(std::shared_ptr<const Published> published) const;
  std::shared_ptr<const Listing> LastListing() const;
  void Remember(std::shared_ptr<const Listing> listing) const;
  // For the reply to an ApplyScript that is done: makes its edits to the last listing too, if
  // nothing has come between the two.
  void FollowEdits(const redisReply& reply, uint64_t receipt, std::span<const Edit> edits) const;
  static std::vector<Edit> MapEdits(std::span<const std::string> names,
                                    const CatalogContents& before, const CatalogContents& after);
  static std::string AddStampedEdits(const Reading& before, const CatalogContents& after,
                                     std::vector<Edit>& edits);
  // Edits that add names may leave at most `most_names`.
  Command ApplyScript(uint64_t receipt, std::span<const Edit> edits, Notice notice,
                      size_t most_names = SIZE_MAX) const;
  absl::StatusOr<bool> Apply(const OpContext& context, uint64_t receipt,
                             std::span<const Edit> edits, Notice notice,
                             size_t most_names = SIZE_MAX);
  // As NoteWritten, for a head that may be older than the script that gave it.
  void NoteLastWritten(Lsn lsn, Clock::time_point sent);
  absl::Status TooManyMaps() const;

  Cluster& cluster_;
  const RedisOptions& options_;
  const uint64_t server_id_ = NewId();
  mutable HighWaterMarks marks_{options_};
  // Whether a script has found a log.
  std::atomic<bool> knows_log_ = false;
  mutable SharedMutex mutex_;
  mutable std::map<std::string, uint64_t> last_ids_ ABSL_GUARDED_BY(mutex_);
  std::pair<Lsn, Clock::time_point> last_written_ ABSL_GUARDED_BY(mutex_);
  mutable std::shared_ptr<const Published> published_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<const Published>();
  mutable std::shared_ptr<const Listing> listing_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<const Listing>();
};

}  // namespace tensorops::redis
