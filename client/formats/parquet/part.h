#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/io/file.h"
#include "client/parquet/library.h"

// One Parquet file, and the columns that a user sees in it.
namespace tensorops::cli::parquet {

// Loads the module, the first time.
absl::StatusOr<const pq::Library*> Library();

struct Column : pq::Field {
  enum class Origin {
    kStored,
    // pandas keeps an index of evenly spaced numbers only as a description.
    kRange,
    // Its values are in the names of folders, such as "day=3".
    kFolder,
    kRowNumber
  };

  bool is_list() const { return !shape.empty(); }
  // Such as "list of float32".
  std::string TypeName() const;

  Origin origin = Origin::kStored;
  // Whether it is a DataFrame's index, and if so, whether the index has a name.
  bool is_index = false;
  bool is_named = true;
  // Of a range.
  int64_t start = 0;
  int64_t step = 1;
};

using Columns = std::vector<const Column*>;

// Their quoted names, or the first few and the last.
std::string Listed(const Columns& columns);

class Part {
 public:
  // `input` must outlive the part.
  static absl::StatusOr<Part> Open(Input& input);

  pq::Reader& reader() const { return *reader_; }
  int64_t rows() const { return reader_->rows(); }
  const std::vector<Column>& columns() const { return columns_; }
  const Column* Find(const std::string& name) const;

  // Refuses a compression bomb: a total of decoded bytes far above the file's size.
  absl::Status CheckDecodedSize(double bytes) const;

 private:
  Part() = default;

  absl::Status MarkPandasIndex();

  std::unique_ptr<pq::Reader> reader_;
  std::vector<Column> columns_;
  uint64_t size_ = 0;
};

}  // namespace tensorops::cli::parquet
