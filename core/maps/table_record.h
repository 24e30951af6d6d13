#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "core/maps/pipeline_record.h"
#include "tensorops/table_types.h"

// What every store writes down about a table of features. Its rows are in ordinary maps.
namespace tensorops {

// By name.
using TableRecords = std::map<std::string, TableSchema, std::less<>>;

absl::Status CheckTableName(std::string_view field, std::string_view name);
absl::Status CheckColumnName(std::string_view field, std::string_view name);
absl::Status CheckTableSchema(const TableSchema& schema);
// NOT_FOUND, with the reason MAP_ABSENT.
absl::Status TableAbsent(std::string_view name);

// Stores rely on this never changing.
std::string ColumnMapName(std::string_view table, std::string_view column);

// The least that a store must have to hold these. map_record.h explains stored versions.
int StoredVersionOf(const PipelineRecords& pipelines, const TableRecords& tables);

// Decoding gives DATA_LOSS for a malformed record.
nlohmann::json TableToJson(const TableSchema& schema);
absl::StatusOr<TableSchema> TableFromJson(const nlohmann::json& object);

}  // namespace tensorops
