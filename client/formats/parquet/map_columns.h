#pragma once

#include <absl/status/statusor.h>

#include "client/formats/format.h"
#include "client/formats/parquet/part.h"

// Which columns are a map's key and its value, and in which dtypes.
namespace tensorops::cli::parquet {

struct MapColumns {
  Columns keys;
  Columns values;
};

// INVALID_ARGUMENT, with the option that decides, where there are two ways to read. `has_folders`
// says that the key could be in the names of folders.
absl::StatusOr<MapColumns> ChooseMapColumns(const Columns& columns, const MapSelection& selection,
                                            bool has_folders);

// As chosen, else as an export recorded it, else as expected, else the columns' own.
absl::StatusOr<DType> ChooseDType(const Columns& side, const TypeChoice& choice);

// The dtype that an export recorded, or else the file's. The column must have one.
DType OwnDType(const Column& column);

}  // namespace tensorops::cli::parquet
