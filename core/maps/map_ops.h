#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "core/maps/map.h"
#include "core/runtime/context.h"
#include "tensorops/map_types.h"

// The calls of maps.proto on an open map, in terms of tensors, for every store. docs/maps.md gives
// their rules. A call that is refused changes nothing.
namespace tensorops {

// Filled in by a lookup even when an absent key then fails it.
struct LookupCounts {
  size_t hits = 0;
  size_t misses = 0;
  // Those of the misses that had no default, and so failed their call.
  size_t refusals = 0;

  LookupCounts& operator+=(const LookupCounts& other) {
    hits += other.hits;
    misses += other.misses;
    refusals += other.refusals;
    return *this;
  }
};

// FAILED_PRECONDITION for a read-only map. Every write that a caller asks for passes this.
absl::Status CheckWritable(const Map& map);

absl::Status InsertOne(OpContext& context, Map& map, const MapEntries& entry);
absl::Status EraseOne(OpContext& context, Map& map, const Tensor& key);
absl::StatusOr<bool> HasKey(OpContext& context, const Map& map, const Tensor& key);
absl::StatusOr<Tensor> LookupOne(OpContext& context, const Map& map, const Tensor& key,
                                 std::optional<DType> value_dtype, LookupCounts& counts);
absl::StatusOr<Tensor> StackKeys(OpContext& context, Map& map, std::optional<DType> key_dtype);

absl::Status BatchInsert(OpContext& context, Map& map, const MapEntries& entries);
// Gives the number of keys that were there.
absl::StatusOr<size_t> BatchErase(OpContext& context, Map& map, const Tensor& keys);
absl::StatusOr<LookupResult> BatchLookup(OpContext& context, const Map& map, const Tensor& keys,
                                         const std::optional<Tensor>& default_value,
                                         LookupCounts& counts,
                                         const std::optional<Pooling>& pooling = {});

// One key and its value, as a stored row that is written now.
absl::StatusOr<Rows> EncodeEntry(const RowCodec& codec, const MapEntries& entry, Budget& budget);
// A batch for a typed map, or one entry for an untyped one, as stored rows that are written now.
absl::StatusOr<Rows> EncodeEntries(const RowCodec& codec, const MapEntries& entries,
                                   Budget& budget);
// As EncodeEntries, for one message of an import. A map without a time to live has no use for write
// times.
absl::StatusOr<Rows> EncodeTransferred(const RowCodec& codec, const TransferredEntries& entries,
                                       Budget& budget);
// The next message of an export, of about `bytes`. None at the end. With `encoded`, the rows of a
// map with an encoding stay so.
absl::StatusOr<std::optional<TransferredEntries>> NextEntries(OpContext& context, MapCursor& cursor,
                                                              size_t bytes, bool encoded = false);

}  // namespace tensorops
