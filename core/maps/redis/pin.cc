#include "core/maps/redis/pin.h"

#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {

bool Pin::Accepts(size_t shard, std::optional<Lsn> found) {
  if (found == lsns_[shard]) return true;
  (found && found->number > lsns_[shard].number ? ahead_ : behind_).set(shard);
  return false;
}

absl::Status Pin::Recover(const OpContext& context) {
  const ShardSet behind = std::exchange(behind_, {});
  const ShardSet ahead = std::exchange(ahead_, {});
  const ShardSet out_of_reach = ahead & rewound_;
  rewound_ |= ahead;
  // A shard with entries that the log has lost passes for one that is ahead, so waiting is no help.
  if (const ShardSet suspect = out_of_reach | (behind & awaited_); suspect.any()) {
    RETURN_IF_ERROR(repair_.Repair(context, map_id_, suspect));
  }
  if (out_of_reach.any()) {
    too_old_ = true;
    return Error(absl::StatusCode::kAborted,
                 "more was written to Redis than its log holds while the map with id {} was being "
                 "read without a copy (--max-map-bytes); try again, with writers paused if need be",
                 map_id_);
  }
  awaited_ |= behind;
  return behind.none() ? absl::OkStatus() : repair_.Await(context, map_id_, lsns_, behind);
}

}  // namespace tensorops::redis
