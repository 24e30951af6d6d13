#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "client/formats/parquet/part.h"
#include "core/base/bytes.h"

// Puts the rows of a stored column together from the levels of its entries.
namespace tensorops::cli::parquet {

constexpr size_t kLargestRowBytes = 64 * kMiB;

// "row 2 (counting from 0) of the column "v"".
std::string RowLocation(std::string_view column, int64_t row);

// Some rows, whose outermost lists may differ in length.
struct Rows {
  // Which of them has this element.
  size_t RowOf(size_t element) const;

  // Of all rows, as a vector.
  Tensor elements;
  // For a column of lists, the length of each row's outermost.
  std::vector<int64_t> lengths = {};
  // The shape of an item of that list.
  Shape item_shape = {};
};

// Refuses nulls, and inner lists that differ in length.
class RowReader {
 public:
  // `decoded` counts the bytes that all readers of the part have given.
  RowReader(const Part& part, std::string name, const pq::Leaf& leaf, size_t run_size,
            double& decoded);

  // Reads on until `wanted` rows are ready, and gives how many are. There are fewer at the end, and
  // if they are far larger than the footer said.
  absl::StatusOr<size_t> Fill(size_t wanted);
  // They must be ready.
  absl::StatusOr<Rows> Take(size_t rows);

 private:
  size_t depth() const { return leaf_.lists.size(); }
  absl::Status Refuse(size_t ready_row, std::string_view fault) const;
  absl::Status ReadScalars(size_t most);
  absl::Status ReadInnermostList();
  absl::Status CloseLists(size_t outermost);
  absl::Status AppendValues(size_t count);

  const Part& part_;
  const std::string name_;
  const pq::Leaf leaf_;
  const std::unique_ptr<pq::LeafReader> reader_;
  double& decoded_;

  pq::Run run_;
  size_t next_entry_ = 0;
  size_t next_value_ = 0;

  // The items so far of each list of the row that is being read. Empty between rows.
  Shape open_lists_;
  size_t row_bytes_ = 0;
  // With -1 until a list of that depth has closed.
  Shape item_shape_;

  int64_t taken_ = 0;
  size_t ready_ = 0;
  std::string bytes_;
  // Of the strings whose text is in `bytes_`.
  std::vector<size_t> sizes_;
  std::vector<int64_t> lengths_;
};

}  // namespace tensorops::cli::parquet
