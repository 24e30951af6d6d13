#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorops/tensor.h"

// What the Parquet module offers: Apache Arrow's reader and writer, without Arrow's types or its
// exceptions. The module is loaded at run time, so only virtual and inline functions cross.
namespace tensorops::pq {

// One of the flat columns in which Parquet stores a field. Each entry has a definition level, which
// says how much of its path is present, and a repetition level, which says which list it continues.
struct Leaf {
  int index = 0;
  // Narrow integers have 32 bits here, and decimals are text such as "-0.07".
  DType stored = DType::kFloat;
  bool is_decimal = false;
  // The definition level of an entry that has a value.
  int16_t present = 0;
  // For each list, from the outermost: the least level of an entry within it. One less is an empty
  // list.
  std::vector<int16_t> lists = {};
};

// A column as the file's users know it.
struct Field {
  std::string name;
  // Arrow's name for the type.
  std::string type_name;
  // Of the elements. Absent if no tensor can hold them, and then the rest means nothing.
  std::optional<DType> dtype = {};
  // Of a row, with -1 for a list whose length the type leaves open.
  Shape shape = {};
  Leaf elements = {};
  // For Spark's vectors: 1 for each that is dense.
  std::optional<Leaf> vector_kinds = {};
  // What ColumnSpec::recorded was, if the file is an export.
  std::string recorded = {};
};

// Some entries of a leaf. The levels are empty if the leaf has none.
struct Run {
  size_t size = 0;
  std::span<const int16_t> definitions = {};
  std::span<const int16_t> repetitions = {};
  // The values of the entries that have one, as a Tensor of Leaf::stored lays them out.
  const char* values = nullptr;
  size_t value_count = 0;
};

class LeafReader {
 public:
  virtual ~LeafReader() = default;
  // It lasts until the next call, and is empty after the last row group.
  virtual absl::StatusOr<Run> Next() = 0;
};

class Reader {
 public:
  virtual ~Reader() = default;
  virtual int64_t rows() const = 0;
  virtual const std::vector<Field>& fields() const = 0;
  // Empty if the file has none under this key.
  virtual std::string Metadata(const std::string& key) const = 0;
  // What the footer says that a leaf decodes to. It counts a dictionary's strings only once.
  virtual double DecodedBytes(const Leaf& leaf) const = 0;
  // The result must not outlive this reader.
  virtual std::unique_ptr<LeafReader> Open(const Leaf& leaf, size_t run_size) = 0;
};

struct Source {
  uint64_t size = 0;
  // Fills all of its second argument from an offset.
  std::function<absl::Status(uint64_t, std::span<char>)> read_at;
  // The most that unpacked pages may take together.
  int64_t memory_limit = 0;
};

struct ColumnSpec {
  std::string name;
  // An integer, float32, float64, bool or string.
  DType dtype = DType::kFloat;
  Shape shape;
  // Whether its strings are declared to be UTF-8.
  bool is_text = false;
  std::string recorded;
};

// The elements of some rows of a column, as a Tensor lays them out.
struct Elements {
  std::string_view bytes;
  size_t count = 0;
};

class Writer {
 public:
  virtual ~Writer() = default;
  virtual absl::Status Write(std::span<const Elements> columns) = 0;
  virtual absl::Status Finish() = 0;
};

using Sink = std::function<absl::Status(std::string_view)>;

struct Library {
  absl::StatusOr<std::unique_ptr<Reader>> (*read)(Source source);
  absl::StatusOr<std::unique_ptr<Writer>> (*write)(std::vector<ColumnSpec> columns, Sink sink);
};

// The module's one symbol, which is a Library.
inline constexpr char kLibrarySymbol[] = "tensorops_parquet_library";

}  // namespace tensorops::pq
