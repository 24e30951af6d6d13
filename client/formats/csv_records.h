#pragma once

#include <absl/status/statusor.h>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "client/formats/format.h"
#include "client/io/file.h"

// CSV's syntax, through libcsv.
namespace tensorops::cli {

struct CsvRecord {
  struct Field {
    size_t offset;
    size_t size;
    // Nothing between the delimiters, not even quotes.
    bool is_missing;
    bool is_quoted = false;
    // How many spaces and tabs were trimmed from each side.
    size_t spaces_before = 0;
    size_t spaces_after = 0;

    bool has_spaces() const { return spaces_before + spaces_after > 0; }
  };

  size_t size() const { return fields.size(); }
  bool has(size_t column) const { return column < size() && !fields[column].is_missing; }
  // Empty for a column that the record does not have.
  std::string_view operator[](size_t column) const {
    if (!has(column)) return {};
    return std::string_view(bytes).substr(fields[column].offset, fields[column].size);
  }

  // Where the record starts, from 1.
  int64_t line = 0;
  std::string bytes;
  // Missing fields at the end of the record are left out.
  std::vector<Field> fields;
};

// Takes any line ending, drops the spaces around unquoted fields, and skips records that hold
// nothing, such as blank lines and a spreadsheet's ",,,".
class CsvRecordReader {
 public:
  // `options` can make spaces data, or both spaces and quotes.
  CsvRecordReader(Input& input, char delimiter, const ReadOptions& options, int64_t first_line = 1);
  ~CsvRecordReader();

  // Nothing at the end. A stray quote is INVALID_ARGUMENT, after the records before it are
  // returned.
  absl::StatusOr<std::optional<CsvRecord>> Next();
  // Whether the input has ended in a record without a line ending.
  bool lacks_last_line_ending() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// `text` as one field, in quotes.
std::string QuoteCsv(std::string_view text);

}  // namespace tensorops::cli
