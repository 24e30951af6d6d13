#include "core/maps/redis/layout.h"

#include <charconv>
#include <vector>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/maps/redis/protocol.h"

namespace tensorops::redis {
namespace {

// Of any key that has this between its first braces: CRC-16/XMODEM, as Redis Cluster specifies.
uint16_t SlotOfTag(std::string_view tag) {
  uint32_t crc = 0;
  for (const char byte : tag) {
    crc ^= static_cast<uint32_t>(static_cast<uint8_t>(byte)) << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
  }
  return crc % kSlotCount;
}

// For each slot, the least positive number that hashes to it when written in decimal.
std::vector<uint32_t> FindTags() {
  std::vector<uint32_t> tags(kSlotCount);
  for (uint32_t tag = 1, found = 0; found < kSlotCount; ++tag) {
    uint32_t& least = tags[SlotOfTag(std::to_string(tag))];
    if (least != 0) continue;
    least = tag;
    ++found;
  }
  return tags;
}

void AppendTensorSpec(std::string& record, const TensorSpec& spec) {
  record += fmt::format(" {} {}", static_cast<int>(spec.dtype), spec.shape.size());
  for (const int64_t size : spec.shape) record += fmt::format(" {}", size);
}

// Takes a number and the space after it. What is no number gives zero.
template <typename Integer>
Integer TakeNumber(std::string_view& text) {
  Integer number = 0;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  text.remove_prefix(std::min(text.size(), static_cast<size_t>(end - text.data()) + 1));
  return number;
}

TensorSpec TakeTensorSpec(std::string_view& text) {
  TensorSpec spec{DTypeFromNumber(TakeNumber<int>(text)).value_or(DType::kFloat)};
  spec.shape.resize(TakeNumber<uint8_t>(text));
  for (int64_t& size : spec.shape) size = TakeNumber<int64_t>(text);
  return spec;
}

}  // namespace

const Key& CatalogKey() {
  static const Key key{"tensorops:{catalog}", SlotOfTag("catalog")};
  return key;
}

Key ShardKey(uint64_t map_id, size_t shard) {
  static const std::vector<uint32_t> tags = FindTags();
  const auto slot =
      static_cast<uint16_t>((map_id + shard * (kSlotCount / kShardCount)) % kSlotCount);
  return {fmt::format("tensorops:{{{}}}:{}:{}", tags[slot], map_id, shard), slot};
}

std::string EncodeIdentity(const MapIdentity& identity) {
  std::string record = fmt::format("{} {}", identity.id, absl::ToUnixMicros(identity.create_time));
  if (identity.spec) {
    AppendTensorSpec(record, identity.spec->key);
    AppendTensorSpec(record, identity.spec->value);
  }
  return record;
}

absl::StatusOr<MapIdentity> DecodeIdentity(std::string_view record) {
  std::string_view rest = record;
  MapIdentity identity;
  identity.id = TakeNumber<uint64_t>(rest);
  identity.create_time = absl::FromUnixMicros(TakeNumber<int64_t>(rest));
  if (!rest.empty()) identity.spec = {TakeTensorSpec(rest), TakeTensorSpec(rest)};
  if (EncodeIdentity(identity) == record && CheckMapSpec(identity.spec).ok()) return identity;
  return Error(absl::StatusCode::kDataLoss, "the catalogue in Redis has the malformed entry {}",
               Quoted(record));
}

}  // namespace tensorops::redis
