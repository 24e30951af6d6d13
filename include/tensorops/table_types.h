#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorops/map_types.h"

// The descriptions of tables that calls take and return. tables.proto documents each field.
namespace tensorops {

struct TableColumn {
  std::string name;
  TensorSpec spec;
  std::optional<std::string> fill = {};

  friend bool operator==(const TableColumn&, const TableColumn&) = default;
};

struct TableSchema {
  MapSpec SpecOf(const TableColumn& column) const { return {{key_dtype}, column.spec}; }
  // Null if there is none.
  const TableColumn* Find(std::string_view name) const {
    for (const TableColumn& column : columns) {
      if (column.name == name) return &column;
    }
    return nullptr;
  }

  std::string key;
  DType key_dtype = DType::kInt64;
  std::vector<TableColumn> columns = {};

  friend bool operator==(const TableSchema&, const TableSchema&) = default;
};

struct TableInfo {
  std::string name;
  TableSchema schema;
  // One for each column.
  std::vector<std::string> map_names = {};
  int64_t size = 0;
  uint64_t position = 0;
};

struct TableHeader {
  std::string table_name;
  TableSchema schema;
  bool replace = false;
  bool allow_spec_change = false;
  bool allow_empty = false;
  uint64_t position = 0;
};

}  // namespace tensorops
