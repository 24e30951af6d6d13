#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "client/formats/csv_table.h"
#include "client/formats/format.h"

namespace tensorops::cli {

// The columns that `selection` names, else the one named "key", else the first. If the first holds
// fractions or vectors, it is the only one named like an id. Where another column could as well be
// the key, the error names --key-columns. Call it before the table's NextRows.
absl::StatusOr<std::vector<size_t>> ChooseKeyColumns(const CsvTable& table,
                                                     const Selection& selection);

}  // namespace tensorops::cli
