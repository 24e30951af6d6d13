#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>
#include "client/formats/csv_records.h"
#include "client/formats/format.h"
#include "client/io/file.h"

namespace tensorops::cli {

// A table as people save it: finds the delimiter and the header, and skips what lies above them.
// Where a file could be read in two ways, it is refused with the option that would decide.
class CsvTable {
 public:
  // `usual_delimiter` is that of the format. A tab is trusted, but a "CSV" file may have any.
  static absl::StatusOr<CsvTable> Open(Input& input, const ReadOptions& options,
                                       char usual_delimiter);

  // Absent if the table has no header.
  const std::optional<CsvRecord>& header() const { return header_; }
  char delimiter() const { return delimiter_; }
  // Zero for a file that holds nothing.
  size_t width() const { return width_; }
  HeaderLikelihood header_likelihood() const { return header_likelihood_; }
  // For messages: "a table with commas and a header".
  std::string layout() const;
  // Up to a hundred of the first rows, until NextRows is called.
  std::span<const CsvRecord> sample() const;
  // Whether the header or most sampled rows show that the table's author put spaces around fields.
  bool is_padded() const;
  // How many of the first columns have no name, as an index from pandas or R has none.
  size_t CountIndexColumns() const;

  // About kBatchBytes of rows, none wider than the table. Empty at the end.
  absl::StatusOr<std::vector<CsvRecord>> NextRows();
  // For `rows`, even if empty, and each later batch: `convert` runs on another thread while this
  // one reads on, and then `deliver` runs on this one. Failures come in the file's order. Gives the
  // last row, which has no fields if there is none.
  absl::StatusOr<CsvRecord> ForEachBatch(
      std::vector<CsvRecord> rows,
      absl::FunctionRef<absl::Status(const std::vector<CsvRecord>&)> convert,
      absl::FunctionRef<absl::Status()> deliver);

 private:
  CsvTable() = default;
  absl::StatusOr<std::vector<CsvRecord>> ReadBatch();
  absl::Status CheckQuotes(const CsvRecord& row) const;

  std::unique_ptr<CsvRecordReader> records_;
  std::optional<CsvRecord> header_;
  size_t width_ = 0;
  int64_t first_line_ = 0;
  char delimiter_ = ',';
  HeaderLikelihood header_likelihood_ = HeaderLikelihood::kNone;
  // Whether quotes could be data, because neither the user nor a typed header has said otherwise.
  bool quotes_may_be_data_ = false;
  // The rows that Open read to detect the layout. NextRows returns them first.
  std::vector<CsvRecord> first_rows_;
};

}  // namespace tensorops::cli
