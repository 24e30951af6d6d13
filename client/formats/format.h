#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/io/cells.h"
#include "client/io/file.h"
#include "client/io/literal.h"
#include "core/base/bytes.h"
#include "tensorops/map_types.h"

// What the file formats implement. Everything moves in batches, so a file may exceed memory.
namespace tensorops::cli {

// The approximate size of each batch that a reader yields.
constexpr size_t kBatchBytes = kMiB;

// Whether a first row that was taken for data could be the names 0, 1, 2... that pandas gives to
// unnamed columns.
enum class HeaderLikelihood { kNone, kPossible, kLikely };

class TensorReader {
 public:
  virtual ~TensorReader() = default;
  // The next rows of the first axis, or nothing after the last. The first call always gives a
  // tensor, which may have no rows or be a scalar.
  virtual absl::StatusOr<std::optional<Tensor>> Next() = 0;
  // For messages: the part of the file that is read, such as "column 2".
  virtual std::string origin() const { return "the rows"; }
  virtual HeaderLikelihood header_likelihood() const { return HeaderLikelihood::kNone; }
};

// For the formats that have to be read whole.
class OneBatchReader final : public TensorReader {
 public:
  explicit OneBatchReader(Tensor tensor) : tensor_(std::move(tensor)) {}
  absl::StatusOr<std::optional<Tensor>> Next() override { return std::exchange(tensor_, {}); }

 private:
  std::optional<Tensor> tensor_;
};

// Writes one tensor, whose dtype and shape were given at its creation. It takes the rows in order.
class TensorWriter {
 public:
  virtual ~TensorWriter() = default;
  virtual absl::Status Write(const Tensor& rows) = 0;
  virtual absl::Status Finish() { return absl::OkStatus(); }
};

// How a map's file was interpreted, to be shown to the user.
struct ReadSummary {
  // Such as "a table with commas and a header". Empty for a pair of files.
  std::string layout;
  // Such as "column 2".
  std::string keys;
  std::string values;
};

// Receives a map's spec and entries while its file is read.
class MapSink {
 public:
  virtual ~MapSink() = default;
  // The next three are optional, and come before Begin. Only a .pb export has options and a
  // position.
  virtual void TakeSummary(const ReadSummary&) {}
  virtual void TakeOptions(const MapOptions&) {}
  virtual void TakePosition(uint64_t) {}
  // Reports a row that the reader left out, because its format keeps the first row of each key.
  virtual void SkipRepeatedKey() {}
  // Called once, before any entries. It is not called for a file with neither entries nor types.
  virtual absl::Status Begin(const std::optional<MapSpec>& spec) = 0;
  virtual absl::Status Write(const MapEntries& entries) = 0;
  // Called instead of Write for a .pb export. Encoded rows have the encoding that TakeOptions gave.
  virtual absl::Status WriteTransferred(const TransferredEntries& entries) {
    return Write({entries.keys, entries.values});
  }
};

// Writes the entries of the map whose MapInfo was given at its creation.
class MapWriter {
 public:
  virtual ~MapWriter() = default;
  virtual absl::Status Write(const MapEntries& entries) = 0;
  // An alternative to Write. The rows may be encoded only if the format keeps_encoded_rows.
  virtual absl::Status WriteTransferred(const TransferredEntries& entries) {
    return Write({entries.keys, entries.values});
  }
  virtual absl::Status Finish() { return absl::OkStatus(); }
};

// Which part of a file is wanted, and as what.
struct Selection {
  TypeChoice type = {};
  // A table's columns, as names, numbers from 1, or ranges. Also the names of a record's members
  // or of an archive's array. Empty for the default.
  std::vector<std::string> columns = {};
  // The option that sets `columns`, for messages. Empty if there is none.
  std::string_view columns_option = {};
};

struct MapSelection {
  Selection keys;
  Selection values;
};

struct Format;

// What the user says about the files to read. Whatever is absent is worked out from each file.
struct ReadOptions {
  const Format* format = nullptr;
  std::optional<char> delimiter = {};
  std::optional<bool> has_header = {};
  bool decimal_comma = false;
  // Whether a table's quotes, spaces and # are data.
  std::optional<bool> is_verbatim = {};
  // Makes spaces data, while quotes still quote.
  bool keeps_spaces = false;

  bool has_table_options() const {
    return delimiter || has_header || decimal_comma || is_verbatim || keeps_spaces;
  }
};

// The start of a file, for detecting its format.
struct Sample {
  std::string_view bytes;
  // See SampleLines.
  std::vector<std::string_view> lines;
};

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

template <typename T>
using StatusOrPtr = absl::StatusOr<std::unique_ptr<T>>;

// Several arrays with names, any of which can be read while another is.
class Archive {
 public:
  struct Member {
    std::string name;
    // Of the whole array, or why it cannot be read.
    absl::StatusOr<TensorSpec> spec;
  };

  virtual ~Archive() = default;
  virtual const std::vector<Member>& members() const = 0;
  // The reader may outlive the archive.
  virtual StatusOrPtr<TensorReader> Open(size_t member) = 0;
};

// A file format. The functions for what it does not support are null. Readers and writers refer to
// their Input or Output, which must outlive them.
struct Format {
  // The value of --format and --input-format. It is also the extension of a file that the command
  // writes.
  std::string_view name;
  // A binary file is never written to a terminal.
  bool is_binary = false;
  // Whether its readers honour Selection::columns.
  bool has_columns = false;
  // If false, write_map is called only for typed maps.
  bool holds_untyped_maps = false;
  bool keeps_encoded_rows = false;

  // Whether a file looks like this format. ChooseInputFormat settles which is asked first.
  bool (*recognises)(const Sample&) = nullptr;

  StatusOrPtr<TensorReader> (*read_tensor)(Input&, const ReadOptions&, const Selection&) = nullptr;
  // The spec has the whole tensor's shape.
  StatusOrPtr<TensorWriter> (*write_tensor)(Output&, const TensorSpec&) = nullptr;

  absl::Status (*read_map)(Input&, const ReadOptions&, const MapSelection&, MapSink&) = nullptr;
  StatusOrPtr<MapWriter> (*write_map)(Output&, const MapInfo&) = nullptr;
  // A format of named arrays has this instead of read_tensor and read_map.
  StatusOrPtr<Archive> (*open_archive)(Input&) = nullptr;

  // Several tensors in one file, which may differ in dtype and shape.
  absl::StatusOr<Literal> (*read_list)(Input&) = nullptr;
  absl::Status (*write_list)(Output&, const std::vector<Tensor>&) = nullptr;
  absl::Status (*write_named)(Output&, const NamedTensors&) = nullptr;
};

// Gives a sink the batches of a typed map, in the shapes that were chosen. The first sets the spec.
class BatchFeeder {
 public:
  BatchFeeder(const MapSelection& selection, MapSink& sink) : selection_(selection), sink_(sink) {}

  // `keys` and `values` each have one row for each entry.
  absl::Status Feed(const Tensor& keys, const Tensor& values);

 private:
  const MapSelection& selection_;
  MapSink& sink_;
  bool begun_ = false;
};

// The size of the first axis. A scalar counts as one row.
size_t CountRows(const Tensor& tensor);
// The dtype and shape of one row.
TensorSpec RowSpec(DType dtype, const Shape& shape);
inline TensorSpec RowSpec(const Tensor& tensor) { return RowSpec(tensor.dtype(), tensor.shape()); }
// Gives each row the chosen shape, or else the expected one if it has as many elements.
absl::StatusOr<Tensor> ShapeRows(const Tensor& batch, const TypeChoice& choice);
// Text cannot show every axis. If `declared`, in which -1 is any size, has more of them, this makes
// a scalar a batch of one and gives flat rows their shape. Anything else is returned as it is.
Tensor WithDeclaredAxes(const Tensor& tensor, const Shape& declared);
// The shape of `rows` rows of this spec.
Shape BatchShape(size_t rows, const TensorSpec& spec);

}  // namespace tensorops::cli
