#pragma once

#include <absl/status/statusor.h>

#include "tensorops/table_types.h"
#include "tensorops/v1/tables.pb.h"

// The descriptions of tables, to and from their messages.
namespace tensorops::wire {

v1::TableSchema EncodeTableSchema(const TableSchema& schema);
absl::StatusOr<TableSchema> DecodeTableSchema(const v1::TableSchema& message);

v1::TableInfo EncodeTableInfo(const TableInfo& info);
absl::StatusOr<TableInfo> DecodeTableInfo(const v1::TableInfo& message);

}  // namespace tensorops::wire
