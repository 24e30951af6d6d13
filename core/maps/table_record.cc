#include "core/maps/table_record.h"

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/tensor/visit.h"

namespace tensorops {
namespace {

// Leaves a column's map enough of its name for a hash.
constexpr size_t kMaxTableNameLength = 100;
constexpr size_t kMostColumnNameBytes = 1024;
constexpr size_t kMostColumns = 1000;
// Of a store with a table, or with a version that follows a map.
constexpr int kStoredVersionOfTables = 3;

uint64_t Fnv1a(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace

absl::Status CheckTableName(std::string_view field, std::string_view name) {
  if (name.size() <= kMaxTableNameLength && IsMapName(name)) return absl::OkStatus();
  return InvalidArgument("{} is {}, but needs 1 to {} of the characters A-Z a-z 0-9 . _ -", field,
                         Quoted(name), kMaxTableNameLength);
}

absl::Status CheckColumnName(std::string_view field, std::string_view name) {
  if (!name.empty() && name.size() <= kMostColumnNameBytes) return absl::OkStatus();
  return InvalidArgument("{} has {} bytes, but needs 1 to {}", field, name.size(),
                         kMostColumnNameBytes);
}

absl::Status CheckTableSchema(const TableSchema& schema) {
  RETURN_IF_ERROR(CheckColumnName("the key's name", schema.key));
  if (!IsInteger(schema.key_dtype) && schema.key_dtype != DType::kString) {
    return InvalidArgument("the key {} is {}, but needs to be integers or strings",
                           Quoted(schema.key), DTypeName(schema.key_dtype));
  }
  if (schema.columns.empty() || schema.columns.size() > kMostColumns) {
    return InvalidArgument("a table needs 1 to {} columns beside its key, but this one has {}",
                           kMostColumns, schema.columns.size());
  }
  std::set<std::string_view> names = {schema.key};
  for (const TableColumn& column : schema.columns) {
    RETURN_IF_ERROR(CheckColumnName("a column's name", column.name));
    if (!names.insert(column.name).second) {
      return InvalidArgument("several columns are named {}", Quoted(column.name));
    }
    const std::string subject = "column " + Quoted(column.name);
    RETURN_IF_ERROR(WithContext(subject, CheckMapSpec(schema.SpecOf(column))));
    if (column.fill &&
        (column.spec.shape.size() != 1 || column.fill->size() > kMostColumnNameBytes)) {
      return InvalidArgument("{} has a fill, which needs a list and at most {} bytes", subject,
                             kMostColumnNameBytes);
    }
  }
  return absl::OkStatus();
}

absl::Status TableAbsent(std::string_view name) {
  return MakeStatus(absl::StatusCode::kNotFound, Reason::kMapAbsent,
                    "there is no table named " + Quoted(name));
}

std::string ColumnMapName(std::string_view table, std::string_view column) {
  std::string name = fmt::format("{}.{}", table, column);
  if (IsMapName(name)) return name;
  const std::string suffix = fmt::format("-{:016x}", Fnv1a(column));
  name.resize(std::min(name.size(), kMaxMapNameLength - suffix.size()));
  for (char& letter : name) {
    if (!IsMapName({&letter, 1})) letter = '_';
  }
  return name + suffix;
}

int StoredVersionOf(const PipelineRecords& pipelines, const TableRecords& tables) {
  if (!tables.empty() || !FollowedNames(pipelines).empty()) return kStoredVersionOfTables;
  return pipelines.empty() ? 1 : kStoredVersionOfPipelines;
}

nlohmann::json TableToJson(const TableSchema& schema) {
  nlohmann::json columns = nlohmann::json::array();
  for (const TableColumn& column : schema.columns) {
    nlohmann::json& object = columns.emplace_back(TensorSpecToJson(column.spec));
    object["name"] = column.name;
    if (column.fill) object["fill"] = *column.fill;
  }
  return {{"key", schema.key},
          {"key_dtype", static_cast<int>(schema.key_dtype)},
          {"columns", std::move(columns)}};
}

absl::StatusOr<TableSchema> TableFromJson(const nlohmann::json& object) {
  const auto malformed = [](std::string_view detail) {
    return Error(absl::StatusCode::kDataLoss, "the catalogue has a malformed table: {}",
                 Quoted(detail));
  };
  TableSchema schema;
  try {
    schema.key = object.at("key").get<std::string>();
    schema.key_dtype = DTypeFromNumber(JsonInteger<int>(object.at("key_dtype"))).value();
    for (const nlohmann::json& column : object.at("columns")) {
      schema.columns.push_back({column.at("name").get<std::string>(), TensorSpecFromJson(column)});
      if (column.contains("fill"))
        schema.columns.back().fill = column.at("fill").get<std::string>();
    }
  } catch (const std::exception& error) {
    return malformed(error.what());
  }
  if (const absl::Status sound = CheckTableSchema(schema); !sound.ok()) {
    return malformed(MessageOf(sound));
  }
  return schema;
}

}  // namespace tensorops
