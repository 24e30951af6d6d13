#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "client/formats/parquet/column_tensors.h"
#include "client/formats/parquet/folders.h"

namespace tensorops::cli::parquet {

// A file, or a folder of parts, as one table. A failure in a folder starts with the part's name.
class Dataset {
 public:
  // Takes some rows of each wanted column.
  using Sink = absl::FunctionRef<absl::Status(std::vector<Tensor>)>;

  // `input` must outlive the dataset.
  static absl::StatusOr<Dataset> Open(Input& input);

  // Those of the first part that has rows, and then those in the folders' names.
  Columns columns() const;
  // Whether the rows are spread over folders, whose names could hold the key.
  bool has_folders() const;
  // Such as "Parquet in 3 parts".
  std::string layout() const;

  // Checks every part's footer before it reads any rows. `columns_option` is what the user can
  // choose columns with; if it is empty they have, and the parts may differ in their other columns.
  absl::Status Read(std::vector<WantedColumn> wanted, std::string_view columns_option, Sink sink);

 private:
  using Visit = absl::FunctionRef<absl::Status(const Part&, const PartPath&)>;

  explicit Dataset(Input& input) : input_(&input) {}

  absl::Status VisitPart(const PartPath& path, Visit visit) const;
  void AddFolderColumns();
  absl::Status CheckAlike(const Part& part, const std::vector<WantedColumn>& wanted,
                          std::string_view columns_option) const;

  Input* input_;
  // For a file, one with an empty path.
  std::vector<PartPath> parts_;
  size_t empty_parts_ = 0;
  std::vector<Column> columns_;
};

}  // namespace tensorops::cli::parquet
