#include "core/maps/disk/records.h"

#include <nlohmann/json.hpp>

#include <set>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops::disk {
namespace {

using nlohmann::json;

absl::Status MalformedRecord() { return absl::DataLossError("a record of rows is malformed"); }

void AppendColumn(std::string& record, const Column& column) {
  if (column.width() != kVariableWidth) {
    record.append(column.cells().bytes());
    return;
  }
  for (size_t i = 0; i < column.size(); ++i) {
    AppendRaw(record, static_cast<uint32_t>(column[i].size()));
    record.append(column[i]);
  }
}

absl::StatusOr<Column> ReadColumn(ByteReader& reader, size_t count, size_t width) {
  const size_t least_bytes = width == kVariableWidth ? sizeof(uint32_t) : width;
  if (count > reader.rest().size() / least_bytes) return MalformedRecord();
  if (width != kVariableWidth) {
    const std::string_view bytes = reader.Take(count * width);
    ASSIGN_OR_RETURN(Tensor cells, Tensor::FromBytes(DType::kUint8, {std::ssize(bytes)}, bytes));
    return Column(std::move(cells), width);
  }
  std::vector<std::string_view> cells(count);
  for (std::string_view& cell : cells) cell = reader.Take(reader.Read<uint32_t>());
  return Column(Tensor::Vector<std::string_view>(cells), width);
}

absl::StatusOr<StoredMap> DecodeStoredMap(const json& map) {
  ASSIGN_OR_RETURN(MapRecord record, RecordFromJson(map));
  return StoredMap{.name = map.at("name").get<std::string>(),
                   .record = std::move(record),
                   .checkpoint = {.generation = JsonInteger<uint64_t>(map.at("generation")),
                                  .chunks = JsonInteger<uint64_t>(map.at("chunks")),
                                  .log_start = JsonInteger<uint64_t>(map.at("log_start"))}};
}

}  // namespace

std::string MakeKey(char prefix, std::initializer_list<uint64_t> numbers) {
  std::string key(1, prefix);
  for (const uint64_t number : numbers) key = ExtendKey(std::move(key), number);
  return key;
}

std::string ExtendKey(std::string key, uint64_t number) {
  AppendRaw(key, __builtin_bswap64(number));
  return key;
}

uint64_t MapIdOfKey(std::string_view key) {
  ByteReader reader(key);
  reader.Take(1);
  return __builtin_bswap64(reader.Read<uint64_t>());
}

std::string EncodeMutation(const Mutation& mutation) {
  const Rows& rows = mutation.rows;
  std::string record;
  record.reserve(1 + sizeof(uint32_t) * (1 + 2 * rows.keys.size()) + rows.keys.bytes() +
                 rows.values.bytes());
  AppendRaw(record, mutation.kind);
  AppendRaw(record, static_cast<uint32_t>(rows.keys.size()));
  AppendColumn(record, rows.keys);
  AppendColumn(record, rows.values);
  return record;
}

absl::StatusOr<Mutation> DecodeMutation(std::string_view record, RowLayout layout) {
  ByteReader reader(record);
  Mutation mutation{reader.Read<Mutation::Kind>(), {}};
  const auto count = reader.Read<uint32_t>();
  ASSIGN_OR_RETURN(mutation.rows.keys, ReadColumn(reader, count, layout.key_width));
  if (mutation.kind == Mutation::Kind::kInsert) {
    ASSIGN_OR_RETURN(mutation.rows.values, ReadColumn(reader, count, layout.value_width));
  } else if (mutation.kind != Mutation::Kind::kErase) {
    return MalformedRecord();
  }
  if (!reader.ok() || !reader.rest().empty()) return MalformedRecord();
  return mutation;
}

std::string EncodeCatalog(std::span<const StoredMap> maps) {
  json catalog = json::array();
  for (const StoredMap& stored : maps) {
    json& map = catalog.emplace_back(RecordToJson(stored.record));
    map["name"] = stored.name;
    map["generation"] = stored.checkpoint.generation;
    map["chunks"] = stored.checkpoint.chunks;
    map["log_start"] = stored.checkpoint.log_start;
  }
  return catalog.dump();
}

absl::StatusOr<std::vector<StoredMap>> DecodeCatalog(std::string_view record) {
  const auto malformed = [](std::string_view cause) {
    return Error(absl::StatusCode::kDataLoss, "the catalogue is malformed: {}", Quoted(cause));
  };
  std::vector<StoredMap> maps;
  try {
    const json catalog = json::parse(record);
    if (!catalog.is_array()) return malformed("it is not a list");
    for (const json& map : catalog) {
      ASSIGN_OR_RETURN(maps.emplace_back(), DecodeStoredMap(map));
    }
  } catch (const std::exception& error) {
    return malformed(error.what());
  }
  std::set<std::string_view> names;
  std::set<uint64_t> ids;
  for (const StoredMap& map : maps) {
    const absl::Status status = CheckMapName("a name", map.name);
    if (!status.ok()) return malformed(MessageOf(status));
    if (!names.insert(map.name).second || !ids.insert(map.record.id).second) {
      return malformed("a name or an id appears twice");
    }
  }
  return maps;
}

}  // namespace tensorops::disk
