#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "client/formats/csv_records.h"

namespace tensorops::cli {

// Checks that the spaces trimmed from one column of strings were padding. They may be data instead:
// a tokenizer's "the" and " the" are two keys, and most CSV writers quote neither.
//
// Spaces count as padding only in a table that is padded elsewhere too, and only if they are on
// both sides of a string, or are the same in every row, or align the column.
class PaddingCheck {
 public:
  PaddingCheck(size_t column, bool table_is_padded)
      : column_(column), table_is_padded_(table_is_padded) {}

  // Takes every row in order. Each must have the column. A failure names the options that decide.
  absl::Status Add(const CsvRecord& row);

 private:
  bool FitsEarlierRows(const CsvRecord::Field& field);

  size_t column_;
  bool table_is_padded_;
  std::optional<CsvRecord::Field> first_field_;
  bool is_uniform_ = true;
  bool is_aligned_ = true;
  // The latest string that had spaces, for the message. A later row without any can fail the check.
  int64_t spaced_line_ = 0;
  std::string spaced_text_;
};

}  // namespace tensorops::cli
