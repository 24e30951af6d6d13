#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <vector>

#include "client/formats/parquet/column_tensors.h"
#include "client/formats/parquet/folders.h"

// Reads some columns of one part side by side. The part must have those that are stored.
namespace tensorops::cli::parquet {

// What a row takes on average, by the footer. INVALID_ARGUMENT if the part is past a limit.
absl::StatusOr<double> RowBytes(const Part& part, const std::vector<WantedColumn>& wanted);

// Gives `sink` batches of about kBatchBytes. The part follows `rows_before` rows of others.
absl::Status ReadPart(const Part& part, const PartPath& path, int64_t rows_before,
                      std::vector<WantedColumn>& wanted,
                      absl::FunctionRef<absl::Status(std::vector<Tensor>)> sink);

}  // namespace tensorops::cli::parquet
