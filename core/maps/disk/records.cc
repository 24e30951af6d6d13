#include "core/maps/disk/records.h"

#include <nlohmann/json.hpp>

#include <map>
#include <set>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops::disk {
namespace {

using nlohmann::json;

// A record's kind, numbered after those of Mutation.
constexpr char kChangeKind = 3;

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

size_t MostBytesOf(const Rows& rows) {
  return 1 + sizeof(uint32_t) * (1 + 2 * rows.keys.size()) + rows.keys.bytes() +
         rows.values.bytes();
}

void AppendMutation(std::string& record, Mutation::Kind kind, const Rows& rows) {
  AppendRaw(record, kind);
  AppendRaw(record, static_cast<uint32_t>(rows.keys.size()));
  AppendColumn(record, rows.keys);
  AppendColumn(record, rows.values);
}

absl::StatusOr<Mutation> ReadMutation(ByteReader& reader, RowLayout layout) {
  Mutation mutation{reader.Read<Mutation::Kind>(), {}};
  const auto count = reader.Read<uint32_t>();
  ASSIGN_OR_RETURN(mutation.rows.keys, ReadColumn(reader, count, layout.key_width));
  if (mutation.kind == Mutation::Kind::kInsert) {
    ASSIGN_OR_RETURN(mutation.rows.values, ReadColumn(reader, count, layout.value_width));
  } else if (mutation.kind != Mutation::Kind::kErase) {
    return MalformedRecord();
  }
  if (!reader.ok()) return MalformedRecord();
  return mutation;
}

absl::StatusOr<StoredMap> DecodeStoredMap(const json& map) {
  ASSIGN_OR_RETURN(MapRecord record, RecordFromJson(map));
  return StoredMap{
      .name = map.at("name").get<std::string>(),
      .record = std::move(record),
      .checkpoint = {.generation = JsonInteger<uint64_t>(map.at("generation")),
                     .chunks = JsonInteger<uint64_t>(map.at("chunks")),
                     .log_start = JsonInteger<uint64_t>(map.at("log_start")),
                     .position = JsonInteger<uint64_t>(map.value("position", json(0)))}};
}

absl::Status CheckNamesAndIds(const StoredCatalog& catalog) {
  std::map<std::string_view, uint64_t> ids_by_name;
  std::set<uint64_t> ids;
  for (const StoredMap& map : catalog.maps) {
    RETURN_IF_ERROR(CheckMapName("a name", map.name));
    if (!ids_by_name.emplace(map.name, map.record.id).second || !ids.insert(map.record.id).second) {
      return absl::DataLossError("a name or an id appears twice");
    }
  }
  for (const auto& [name, record] : catalog.pipelines) {
    RETURN_IF_ERROR(CheckMapName("a pipeline's name", name));
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        const auto bound = ids_by_name.find(map.name);
        if (bound == ids_by_name.end() || (bound->second != map.id && !map.is_followed())) {
          return absl::DataLossError("a pipeline's map is missing");
        }
      }
    }
  }
  for (const auto& [name, schema] : catalog.tables) {
    RETURN_IF_ERROR(CheckTableName("a table's name", name));
    for (const TableColumn& column : schema.columns) {
      if (ids_by_name.contains(ColumnMapName(name, column.name))) continue;
      return absl::DataLossError("a table's map is missing");
    }
  }
  return absl::OkStatus();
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

// Salvage counts on two numbers in each key.
std::string DefinitionKey(uint64_t definition_id) {
  return MakeKey(kDefinitionPrefix, {definition_id, 0});
}

std::string EncodeMutation(const Mutation& mutation) {
  std::string record;
  record.reserve(MostBytesOf(mutation.rows));
  AppendMutation(record, mutation.kind, mutation.rows);
  return record;
}

absl::StatusOr<Mutation> DecodeMutation(std::string_view record, RowLayout layout) {
  ByteReader reader(record);
  ASSIGN_OR_RETURN(Mutation mutation, ReadMutation(reader, layout));
  if (!reader.rest().empty()) return MalformedRecord();
  return mutation;
}

std::string EncodeChange(const Column& erased_keys, const Rows& inserts, uint64_t position,
                         std::span<const WriteAddress> parts) {
  const Rows erases{erased_keys};
  std::string record(1, kChangeKind);
  record.reserve(1 + sizeof position + sizeof(uint32_t) + parts.size_bytes() + MostBytesOf(erases) +
                 MostBytesOf(inserts));
  AppendRaw(record, position);
  AppendRaw(record, static_cast<uint32_t>(parts.size()));
  for (const WriteAddress& part : parts) {
    AppendRaw(record, part.map_id);
    AppendRaw(record, part.number);
  }
  AppendMutation(record, Mutation::Kind::kErase, erases);
  AppendMutation(record, Mutation::Kind::kInsert, inserts);
  return record;
}

absl::StatusOr<LoggedWrite> DecodeWrite(std::string_view record, RowLayout layout) {
  LoggedWrite write;
  if (!record.starts_with(kChangeKind)) {
    ASSIGN_OR_RETURN(Mutation mutation, DecodeMutation(record, layout));
    write.mutations.push_back(std::move(mutation));
    return write;
  }
  ByteReader reader(record.substr(1));
  write.position = reader.Read<uint64_t>();
  const auto parts = reader.Read<uint32_t>();
  if (parts == 0 || parts > reader.rest().size() / sizeof(WriteAddress)) return MalformedRecord();
  write.parts.resize(parts);
  for (WriteAddress& part : write.parts) part = {reader.Read<uint64_t>(), reader.Read<uint64_t>()};
  for (const Mutation::Kind kind : {Mutation::Kind::kErase, Mutation::Kind::kInsert}) {
    ASSIGN_OR_RETURN(Mutation mutation, ReadMutation(reader, layout));
    if (mutation.kind != kind) return MalformedRecord();
    write.mutations.push_back(std::move(mutation));
  }
  if (!reader.rest().empty()) return MalformedRecord();
  return write;
}

std::string EncodeCatalog(const StoredCatalog& catalog) {
  json maps = json::array();
  for (const StoredMap& stored : catalog.maps) {
    json& map = maps.emplace_back(RecordToJson(stored.record));
    map["name"] = stored.name;
    map["generation"] = stored.checkpoint.generation;
    map["chunks"] = stored.checkpoint.chunks;
    map["log_start"] = stored.checkpoint.log_start;
    if (stored.checkpoint.position != 0) map["position"] = stored.checkpoint.position;
  }
  if (catalog.pipelines.empty() && catalog.tables.empty()) return maps.dump();
  json whole = {{"maps", std::move(maps)}, {"pipelines", json::object()}};
  for (const auto& [name, schema] : catalog.tables) whole["tables"][name] = TableToJson(schema);
  for (const auto& [name, record] : catalog.pipelines) {
    whole["pipelines"][name] = PipelineToJson(record);
  }
  return whole.dump();
}

absl::StatusOr<StoredCatalog> DecodeCatalog(std::string_view record) {
  const auto malformed = [](std::string_view cause) {
    return Error(absl::StatusCode::kDataLoss, "the catalogue is malformed: {}", Quoted(cause));
  };
  StoredCatalog catalog;
  try {
    const json whole = json::parse(record);
    const json& maps = whole.is_object() ? whole.at("maps") : whole;
    if (!maps.is_array()) return malformed("it is not a list");
    for (const json& map : maps) {
      ASSIGN_OR_RETURN(catalog.maps.emplace_back(), DecodeStoredMap(map));
    }
    if (whole.is_object()) {
      for (const auto& [name, pipeline] : whole.at("pipelines").get_ref<const json::object_t&>()) {
        ASSIGN_OR_RETURN(catalog.pipelines[name], PipelineFromJson(pipeline));
      }
    }
    if (whole.contains("tables")) {
      for (const auto& [name, table] : whole.at("tables").get_ref<const json::object_t&>()) {
        ASSIGN_OR_RETURN(catalog.tables[name], TableFromJson(table));
      }
    }
  } catch (const std::exception& error) {
    return malformed(error.what());
  }
  const absl::Status sound = CheckNamesAndIds(catalog);
  if (!sound.ok()) return malformed(MessageOf(sound));
  return catalog;
}

}  // namespace tensorops::disk
