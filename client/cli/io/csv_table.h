#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/io/csv_records.h"
#include "client/cli/io/format.h"

namespace tensorops::cli {

// A table as people save it: finds the delimiter and the header, and skips what lies above them.
// Where a file could be read in two ways, it is refused with the option that would decide.
class CsvTable {
 public:
  static absl::StatusOr<CsvTable> Open(Input& input, const ReadOptions& options);

  // Absent if the table has none.
  const std::optional<CsvRecord>& header() const { return header_; }
  // Zero for a file that holds nothing.
  size_t width() const { return width_; }

  // About kBatchBytes of rows, none wider than the table. Empty at the end.
  absl::StatusOr<std::vector<CsvRecord>> NextRows();

 private:
  CsvTable() = default;
  absl::StatusOr<std::vector<CsvRecord>> ReadBatch();

  std::unique_ptr<CsvRecordReader> records_;
  std::optional<CsvRecord> header_;
  size_t width_ = 0;
  int64_t first_line_ = 0;
  // Read to settle the layout, and not yet given out.
  std::vector<CsvRecord> first_rows_;
};

}  // namespace tensorops::cli
