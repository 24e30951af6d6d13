#include "core/maps/map_ops.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/cpu/row_codes.h"
#include "core/maps/live_rows.h"
#include "core/maps/pooling.h"
#include "core/ops/scratch.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

absl::Status RequireTyped(const Map& map) {
  if (map.spec()) return absl::OkStatus();
  return Error(Reason::kMapUntyped,
               "batch calls need a typed map, but this one was created without a spec");
}

absl::Status KeyAbsent(std::string_view field, const Tensor& key, std::string_view advice = "") {
  return Error(Reason::kKeyAbsent, "{} is {}, which is not in the map{}", field, Summary(key),
               advice);
}

absl::Status CheckDType(std::string_view field, std::optional<DType> expected, DType actual) {
  if (!expected || expected == actual) return absl::OkStatus();
  return InvalidArgument("{} is {}, but the map holds {}", field, DTypeName(*expected),
                         DTypeName(actual));
}

// The value of each key, as a column.
absl::StatusOr<Column> FetchValues(OpContext& context, const Map& map, const KeyBatch& batch,
                                   std::span<bool> found) {
  const Column& keys = batch.keys;
  const std::optional<Column>& fallback = batch.fallback;
  const RowCodec codec = map.codec();
  const size_t width = codec.values().width();
  const auto count = static_cast<int64_t>(keys.size());
  if (width == kVariableWidth) {
    RETURN_IF_ERROR(context.budget().Charge("values", keys.size(), sizeof(Blob)));
    ASSIGN_OR_RETURN(TensorBuilder views,
                     TensorBuilder::Create("values", DType::kString, {count}, context.budget()));
    const auto owner = std::make_shared<std::pair<std::vector<Blob>, std::optional<Column>>>(
        keys.size(), fallback);
    std::vector<Blob>& blobs = owner->first;
    RETURN_IF_ERROR(
        map.Lookup(context, keys, {.found = found.data(), .variable_values = blobs.data()}));
    for (size_t i = 0; i < keys.size(); ++i) {
      views.values<std::string_view>()[i] =
          found[i] || !fallback ? blobs[i].view() : batch.FallbackFor(i);
    }
    return Column(std::move(views).Finish(owner), width);
  }

  ASSIGN_OR_RETURN(TensorBuilder bytes,
                   TensorBuilder::Create("values", DType::kUint8,
                                         {count, static_cast<int64_t>(width)}, context.budget()));
  if (const EncodingFacts* const encoding = codec.encoding()) {
    const auto decode = [&](size_t first, std::span<const char* const> rows) {
      for (size_t i = 0; i < rows.size(); ++i) found[first + i] = rows[i] != nullptr;
      cpu::DecodeRows(encoding->row_type, codec.floats(), rows,
                      reinterpret_cast<float*>(bytes.data() + first * width));
    };
    RETURN_IF_ERROR(map.Visit(context, keys, EvenPieces(keys.size(), width), decode));
  } else {
    RETURN_IF_ERROR(
        map.Lookup(context, keys, {.found = found.data(), .fixed_values = bytes.data()}));
  }
  for (size_t i = 0; fallback && i < keys.size(); ++i) {
    if (!found[i]) std::memcpy(bytes.data() + i * width, batch.FallbackFor(i).data(), width);
  }
  return Column(std::move(bytes).Finish(), width);
}

absl::StatusOr<Tensor> Broadcast(const Tensor& scalar, const Shape& shape, Budget& budget) {
  ASSIGN_OR_RETURN(TensorBuilder filled,
                   TensorBuilder::Create("default_value", scalar.dtype(), shape, budget));
  const std::string_view element = scalar.bytes();
  for (size_t i = 0; i < filled.size(); ++i) {
    std::memcpy(filled.data() + i * element.size(), element.data(), element.size());
  }
  return std::move(filled).Finish(std::make_shared<Tensor>(scalar));
}

absl::StatusOr<Column> EncodeDefault(const Map& map, const Shape& batch, const Tensor& value,
                                     Budget& budget) {
  const CellCodec codec = map.codec().values();
  const Shape& one = map.spec()->value.shape;
  if (value.rank() == 0) {
    ASSIGN_OR_RETURN(const Tensor whole, Broadcast(value, one, budget));
    return codec.EncodeBatch("default_value", whole, budget);
  }
  if (value.shape() != one && value.shape() != Concatenate(batch, one)) {
    return InvalidArgument(
        "default_value has the shape {}, but the map needs {}, or {} for one for each key",
        ShapeText(value.shape()), ShapeText(one), ShapeText(Concatenate(batch, one)));
  }
  return codec.EncodeBatch("default_value", value, budget);
}

absl::StatusOr<KeyBatch> EncodeKeyBatch(const Map& map, const Tensor& keys,
                                        const std::optional<Tensor>& default_value,
                                        Budget& budget) {
  RETURN_IF_ERROR(RequireTyped(map));
  const CellCodec codec = map.codec().keys();
  KeyBatch batch;
  ASSIGN_OR_RETURN(batch.shape, codec.BatchShape("keys", keys));
  ASSIGN_OR_RETURN(batch.keys, codec.EncodeBatch("keys", keys, budget));
  if (default_value) {
    ASSIGN_OR_RETURN(batch.fallback, EncodeDefault(map, batch.shape, *default_value, budget));
  }
  return batch;
}

// Counts the keys other than `skip`, and fails at an absent one unless there is a default.
absl::Status CountKeys(const Map& map, const KeyBatch& batch, const std::optional<Column>& skip,
                       std::span<const bool> found, Budget& budget, LookupCounts& counts) {
  counts = {.hits = found.size()};
  if (found.empty() || std::memchr(found.data(), 0, found.size()) == nullptr)
    return absl::OkStatus();
  counts.hits = static_cast<size_t>(std::count(found.begin(), found.end(), true));
  size_t first_miss = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] || (skip && batch.keys[i] == (*skip)[0])) continue;
    if (counts.misses++ == 0) first_miss = i;
  }
  if (counts.misses == 0 || batch.fallback) return absl::OkStatus();
  counts.refusals = counts.misses;
  ASSIGN_OR_RETURN(const Tensor key,
                   map.codec().keys().DecodeOne("keys", batch.keys, first_miss, budget));
  return KeyAbsent(fmt::format("keys[{}]", first_miss), key,
                   "; give a default_value to stand in for absent keys");
}

absl::StatusOr<size_t> WriteTo(const OpContext& context, Map& map, const Mutation& mutation) {
  RETURN_IF_ERROR(CheckWritable(map));
  return map.Write(context, mutation);
}

// Gives the number of keys that were there, which an expired one was not.
absl::StatusOr<size_t> EraseKeys(OpContext& context, Map& map, const Column& keys) {
  size_t most = keys.size();
  if (Expires(map)) {
    constexpr size_t kSetEntryBytes = 64;
    RETURN_IF_ERROR(context.budget().Borrow("keys", keys.size(), kSetEntryBytes));
    ASSIGN_OR_RETURN(auto found, Scratch<bool>::Create("keys", keys.size(), context.budget()));
    RETURN_IF_ERROR(
        LiveRows(map, absl::Now())->Lookup(context, keys, {.found = found.values().data()}));
    std::unordered_set<std::string_view> live;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (found.values()[i]) live.insert(keys[i]);
    }
    most = live.size();
  }
  ASSIGN_OR_RETURN(const size_t erased, WriteTo(context, map, {Mutation::Kind::kErase, {keys}}));
  return std::min(erased, most);
}

// Collects keys, a piece at a time, into one tensor of `count` rows.
class KeyStack {
 public:
  KeyStack(int64_t count, Budget& budget) : count_(count), budget_(budget) {}

  absl::Status Start(const TensorSpec& key) {
    key_ = key;
    ASSIGN_OR_RETURN(stack_, TensorBuilder::Create("keys", key.dtype,
                                                   Concatenate({count_}, key.shape), budget_));
    return absl::OkStatus();
  }

  absl::Status AddUntyped(const Tensor& key) {
    if (!stack_) RETURN_IF_ERROR(Start({key.dtype(), key.shape()}));
    if (key.dtype() != key_.dtype || key.shape() != key_.shape) {
      return InvalidArgument("keys of one dtype and shape are needed, but the map has {} and {}",
                             TypeText(key_.dtype, key_.shape), TypeText(key));
    }
    // A string key stays in memory, beside the stack.
    if (key.dtype() == DType::kString)
      RETURN_IF_ERROR(budget_.Charge("keys", sizeof(Blob) + sizeof(Tensor)));
    Add(key);
    return absl::OkStatus();
  }

  void Add(const Tensor& keys) {
    std::copy(keys.bytes().begin(), keys.bytes().end(), stack_->data() + filled_);
    filled_ += keys.bytes().size();
    if (keys.dtype() == DType::kString) text_->push_back(keys);
  }

  Tensor Finish() && { return std::move(*stack_).Finish(text_); }

 private:
  const int64_t count_;
  Budget& budget_;
  TensorSpec key_;
  std::optional<TensorBuilder> stack_;
  size_t filled_ = 0;
  const std::shared_ptr<std::vector<Tensor>> text_ = std::make_shared<std::vector<Tensor>>();
};

}  // namespace

absl::Status CheckWritable(const Map& map) {
  if (!map.record().options.read_only) return absl::OkStatus();
  return absl::FailedPreconditionError("the map is read-only");
}

absl::Status InsertOne(OpContext& context, Map& map, const MapEntries& entry) {
  ASSIGN_OR_RETURN(Rows rows, EncodeEntry(map.codec(), entry, context.budget()));
  return WriteTo(context, map, {Mutation::Kind::kInsert, std::move(rows)}).status();
}

absl::Status EraseOne(OpContext& context, Map& map, const Tensor& key) {
  ASSIGN_OR_RETURN(const Column cell, map.codec().keys().EncodeOne("key", key, context.budget()));
  ASSIGN_OR_RETURN(const size_t erased, EraseKeys(context, map, cell));
  return erased == 0 ? KeyAbsent("key", key) : absl::OkStatus();
}

absl::StatusOr<bool> HasKey(OpContext& context, const Map& map, const Tensor& key) {
  if (Expires(map)) return HasKey(context, *LiveRows(map, absl::Now()), key);
  ASSIGN_OR_RETURN(const Column cell, map.codec().keys().EncodeOne("key", key, context.budget()));
  bool found = false;
  RETURN_IF_ERROR(map.Lookup(context, cell, {.found = &found}));
  return found;
}

absl::StatusOr<Tensor> LookupOne(OpContext& context, const Map& map, const Tensor& key,
                                 std::optional<DType> value_dtype, LookupCounts& counts) {
  if (Expires(map))
    return LookupOne(context, *LiveRows(map, absl::Now()), key, value_dtype, counts);
  if (map.spec()) RETURN_IF_ERROR(CheckDType("value_dtype", value_dtype, map.spec()->value.dtype));
  ASSIGN_OR_RETURN(const Column cell, map.codec().keys().EncodeOne("key", key, context.budget()));
  bool found = false;
  ASSIGN_OR_RETURN(const Column values, FetchValues(context, map, {{}, cell}, {&found, 1}));
  counts = {.hits = found, .misses = !found, .refusals = !found};
  if (!found) return KeyAbsent("key", key);
  ASSIGN_OR_RETURN(Tensor value,
                   map.codec().values().DecodeOne("value", values, 0, context.budget()));
  RETURN_IF_ERROR(CheckDType("value_dtype", value_dtype, value.dtype()));
  return value;
}

absl::StatusOr<Tensor> StackKeys(OpContext& context, Map& map, std::optional<DType> key_dtype) {
  ASSIGN_OR_RETURN(const std::unique_ptr<MapCursor> cursor, map.Scan(context));
  const std::optional<MapSpec>& spec = map.spec();
  if (!spec && cursor->info().size == 0) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the map is empty and untyped, so its keys have no dtype or shape to stack");
  }
  Budget& budget = context.budget();
  const CellCodec codec = map.codec().keys();
  KeyStack stack(cursor->info().size, budget);
  if (spec) RETURN_IF_ERROR(stack.Start(spec->key));
  while (true) {
    RETURN_IF_ERROR(context.CheckWanted());
    ASSIGN_OR_RETURN(const Rows rows, cursor->Next(context, kMiB, MapCursor::Parts::kKeys));
    const size_t count = rows.keys.size();
    if (count == 0) break;
    if (spec && codec.width() == kVariableWidth)
      RETURN_IF_ERROR(budget.Charge("keys", count, sizeof(Blob)));
    if (spec) {
      ASSIGN_OR_RETURN(const Tensor keys,
                       codec.DecodeBatch("keys", rows.keys, {static_cast<int64_t>(count)}, budget));
      stack.Add(keys);
      continue;
    }
    for (size_t i = 0; i < count; ++i) {
      ASSIGN_OR_RETURN(const Tensor key, codec.DecodeOne("keys", rows.keys, i, budget));
      RETURN_IF_ERROR(stack.AddUntyped(key));
    }
  }
  Tensor keys = std::move(stack).Finish();
  RETURN_IF_ERROR(CheckDType("key_dtype", key_dtype, keys.dtype()));
  return keys;
}

absl::Status BatchInsert(OpContext& context, Map& map, const MapEntries& entries) {
  RETURN_IF_ERROR(RequireTyped(map));
  ASSIGN_OR_RETURN(Rows rows, EncodeEntries(map.codec(), entries, context.budget()));
  return WriteTo(context, map, {Mutation::Kind::kInsert, std::move(rows)}).status();
}

absl::StatusOr<size_t> BatchErase(OpContext& context, Map& map, const Tensor& keys) {
  RETURN_IF_ERROR(RequireTyped(map));
  const CellCodec codec = map.codec().keys();
  RETURN_IF_ERROR(codec.BatchShape("keys", keys).status());
  ASSIGN_OR_RETURN(const Column cells, codec.EncodeBatch("keys", keys, context.budget()));
  return EraseKeys(context, map, cells);
}

absl::StatusOr<LookupResult> BatchLookup(OpContext& context, const Map& map, const Tensor& keys,
                                         const std::optional<Tensor>& default_value,
                                         LookupCounts& counts,
                                         const std::optional<Pooling>& pooling) {
  if (Expires(map)) {
    return BatchLookup(context, *LiveRows(map, absl::Now()), keys, default_value, counts, pooling);
  }
  Budget& budget = context.budget();
  ASSIGN_OR_RETURN(const KeyBatch batch, EncodeKeyBatch(map, keys, default_value, budget));
  ASSIGN_OR_RETURN(TensorBuilder found,
                   TensorBuilder::Create("found", DType::kBool, batch.shape, budget));
  const std::span<bool> flags = found.values<bool>();
  Tensor values;
  if (pooling) {
    std::optional<Column> skip;
    if (pooling->skip_key) {
      ASSIGN_OR_RETURN(skip, map.codec().keys().EncodeOne("skip_key", *pooling->skip_key, budget));
    }
    ASSIGN_OR_RETURN(values, PoolValues(context, map, batch, *pooling, skip, flags));
    RETURN_IF_ERROR(CountKeys(map, batch, skip, flags, budget, counts));
  } else {
    ASSIGN_OR_RETURN(const Column column, FetchValues(context, map, batch, flags));
    RETURN_IF_ERROR(CountKeys(map, batch, std::nullopt, flags, budget, counts));
    ASSIGN_OR_RETURN(values,
                     map.codec().values().DecodeBatch("values", column, batch.shape, budget));
  }
  return LookupResult{std::move(values), std::move(found).Finish(), map.id()};
}

}  // namespace tensorops
