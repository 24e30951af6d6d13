#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "tensorops/tensor.h"

// The descriptions of maps that calls take and return. maps.proto documents each field.
namespace tensorops {

struct TensorSpec {
  DType dtype = DType::kFloat;
  Shape shape = {};

  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

struct MapSpec {
  TensorSpec key;
  TensorSpec value;

  friend bool operator==(const MapSpec&, const MapSpec&) = default;
};

enum class RowEncoding { kNone = 0, kHalf = 1, kBfloat16 = 2, kInt8 = 3, kInt4 = 4 };

// How a map is stored. Its MapSpec, in contrast, says what callers write and read.
struct MapOptions {
  RowEncoding encoding = RowEncoding::kNone;
  // None for rows that never expire.
  std::optional<absl::Duration> time_to_live = {};
  // Whether it refuses every write after its import.
  bool read_only = false;

  friend bool operator==(const MapOptions&, const MapOptions&) = default;
};

struct MapInfo {
  std::string name;
  // Absent for an untyped map.
  std::optional<MapSpec> spec = {};
  uint64_t map_id = 0;
  int64_t size = 0;
  int64_t bytes = 0;
  absl::Time create_time = {};
  MapOptions options = {};
  std::string digest = {};
  uint64_t position = 0;
};

// For a typed map, a batch. For an untyped map, one key and its value.
struct MapEntries {
  Tensor keys;
  Tensor values;
};

// All that one message of an import or an export can hold. Later releases may add members.
struct TransferredEntries {
  Tensor keys;
  Tensor values;
  // Whether `values` is DT_UINT8 [rows, bytes a row], as a map with an encoding stores them.
  bool is_encoded = false;
  // For a map with a time to live: DT_INT64 microseconds since 1970, one for each row.
  std::optional<Tensor> write_times = {};
};

enum class Combiner { kSum = 1, kMean = 2, kSqrtn = 3, kMax = 4 };

enum class Arithmetic { kDefault = 0, kPyTorch = 1 };

// Pools the values of each bag of keys into one DT_FLOAT row.
struct Pooling {
  Combiner combiner = Combiner::kSum;
  // Marks the bags of a 1-D batch. Without it, they are the batch's last axis.
  std::optional<Tensor> row_splits = {};
  // Padding, which is left out and reported as not found.
  std::optional<Tensor> skip_key = {};
  // DT_FLOAT, of the batch's shape.
  std::optional<Tensor> weights = {};
  Arithmetic arithmetic = Arithmetic::kDefault;
};

struct LookupResult {
  Tensor values;
  // DT_BOOL, of the batch's shape.
  Tensor found;
  uint64_t map_id = 0;
};

struct ImportHeader {
  std::string map_name;
  std::optional<MapSpec> spec = {};
  bool replace = false;
  // The id that the replaced map must have. Zero skips the check.
  uint64_t expected_map_id = 0;
  bool allow_spec_change = false;
  // If absent, a replacement inherits the options of the map that it replaces.
  std::optional<MapOptions> options = {};
  bool staged = false;
  std::string digest = {};
  uint64_t position = 0;
};

// A vector of keys, and by column a row for each.
struct TableRows {
  Tensor keys;
  std::map<std::string, Tensor, std::less<>> columns = {};
};

// What ApplyChanges does to one map or table. The erases come first.
struct MapChange {
  std::string map_name;
  // The id that the map must have. Zero skips the check.
  uint64_t expected_map_id = 0;
  std::optional<Tensor> erase_keys = {};
  std::optional<MapEntries> inserts = {};
  // For a table, in place of `inserts`. Columns may be left out only for keys that it has.
  std::optional<TableRows> rows = {};
};

// The position of a set of changes in the caller's stream, such as a Kafka offset.
struct StreamPlace {
  // Zero to leave the maps' positions as they are.
  uint64_t position = 0;
  std::optional<uint64_t> expected_position = {};
};

struct SwapPair {
  std::string first_name;
  std::string second_name;
  // The id that the first map must have. Zero skips the check.
  uint64_t expected_first_id = 0;
};

}  // namespace tensorops
