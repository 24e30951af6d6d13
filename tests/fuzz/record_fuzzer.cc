// Feeds the decoders of what is stored on disk. Whatever they accept must encode back unchanged.
#include <cstdlib>

#include "core/maps/disk/records.h"
#include "core/maps/map_record.h"

namespace tensorops::disk {
namespace {

void DecodeChange(std::string_view record, RowLayout layout) {
  const absl::StatusOr<LoggedWrite> write = DecodeWrite(record, layout);
  if (!write.ok() || write->parts.empty()) return;
  const Column& erases = write->mutations.at(0).rows.keys;
  const Rows& inserts = write->mutations.at(1).rows;
  if (EncodeChange(erases, inserts, write->position, write->parts) != record) std::abort();
}

void DecodeRows(std::string_view record, const std::optional<MapSpec>& spec) {
  DecodeChange(record, RowCodec(spec).layout());
  const absl::StatusOr<Mutation> mutation = DecodeMutation(record, RowCodec(spec).layout());
  if (!mutation.ok()) return;
  if (EncodeMutation(*mutation) != record) std::abort();
  const Column& keys = mutation->rows.keys;
  const CellCodec codec = RowCodec(spec).keys();
  for (size_t i = 0; i < keys.size(); ++i) {
    Budget budget(100'000);
    const absl::StatusOr<Tensor> key = codec.DecodeOne("key", keys, i, budget);
    Budget unlimited;
    if (key.ok() && codec.EncodeOne("key", *key, unlimited).value()[0] != keys[i]) std::abort();
  }
}

void Run(std::string_view record) {
  DecodeRows(record, std::nullopt);
  DecodeRows(record, MapSpec{{DType::kInt16}, {DType::kUint8, {3}}});
  DecodeRows(record, MapSpec{{DType::kString, {2}}, {DType::kBool}});
  if (const auto map = RecordFromText(record); map.ok() && RecordToText(*map) != record)
    std::abort();
  if (const auto catalog = DecodeCatalog(record); catalog.ok()) {
    const std::string canonical = EncodeCatalog(*catalog);
    if (EncodeCatalog(DecodeCatalog(canonical).value()) != canonical) std::abort();
  }
}

}  // namespace
}  // namespace tensorops::disk

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tensorops::disk::Run({reinterpret_cast<const char*>(data), size});
  return 0;
}
