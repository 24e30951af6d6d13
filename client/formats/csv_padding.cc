#include "client/formats/csv_padding.h"

#include "core/base/status.h"

namespace tensorops::cli {

absl::Status PaddingCheck::Add(const CsvRecord& row) {
  const CsvRecord::Field& field = row.fields[column_];
  if (field.is_quoted) return absl::OkStatus();
  if (field.has_spaces()) {
    spaced_line_ = row.line;
    spaced_text_ = row[column_];
  }
  if (table_is_padded_ ? FitsEarlierRows(field) : !field.has_spaces()) return absl::OkStatus();
  return InvalidArgument(
      "line {}, column {} has a space beside {}, which could be padding or a part of the string; "
      "give --keep-spaces to keep it (or --verbatim, if quotes are data too), or --no-verbatim to "
      "drop it",
      spaced_line_, column_ + 1, Quoted(spaced_text_));
}

bool PaddingCheck::FitsEarlierRows(const CsvRecord::Field& field) {
  if (field.spaces_before > 0 && field.spaces_after > 0) return true;
  if (!first_field_) first_field_ = field;
  const auto width = [](const CsvRecord::Field& each) {
    return each.spaces_before + each.size + each.spaces_after;
  };
  is_uniform_ &= field.spaces_before == first_field_->spaces_before &&
                 field.spaces_after == first_field_->spaces_after;
  is_aligned_ &= width(field) == width(*first_field_);
  return is_uniform_ || is_aligned_;
}

}  // namespace tensorops::cli
