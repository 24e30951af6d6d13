#include "client/formats/parquet/dataset.h"

#include <algorithm>
#include <set>

#include "client/formats/parquet/part_reader.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli::parquet {

absl::StatusOr<Dataset> Dataset::Open(Input& input) {
  Dataset dataset(input);
  std::vector<PartPath> paths(1);
  if (input.is_folder()) {
    ASSIGN_OR_RETURN(paths, FindParts(input.name()));
  }
  for (const PartPath& path : paths) {
    RETURN_IF_ERROR(dataset.VisitPart(path, [&](const Part& part, const PartPath&) {
      // A part without rows may be without types too.
      const bool has_rows = part.rows() != 0;
      if (dataset.parts_.empty() && (has_rows || &path == paths.data())) {
        dataset.columns_ = part.columns();
      }
      if (has_rows) dataset.parts_.push_back(path);
      return absl::OkStatus();
    }));
  }
  dataset.empty_parts_ = paths.size() - dataset.parts_.size();
  dataset.AddFolderColumns();
  return dataset;
}

absl::Status Dataset::VisitPart(const PartPath& path, Visit visit) const {
  const auto read = [&](Input& input) -> absl::Status {
    ASSIGN_OR_RETURN(const Part part, Part::Open(input));
    return visit(part, path);
  };
  if (!input_->is_folder()) return read(*input_);
  const std::filesystem::path file = input_->name() / path.relative;
  // Opening a pipe would wait for its writer.
  std::error_code error;
  if (std::filesystem::is_other(file, error)) {
    return InvalidArgument("{} is not a regular file", path.relative.string());
  }
  ASSIGN_OR_RETURN(Input input, Input::Open(file));
  return WithContext(path.relative.string(), read(input));
}

void Dataset::AddFolderColumns() {
  std::map<std::string, bool> has_only_integers;
  for (const PartPath& path : parts_) {
    for (const auto& [name, value] : path.partition) {
      has_only_integers.try_emplace(name, true).first->second &= !value || IsPlainInteger(*value);
    }
  }
  for (const auto& [name, is_integer] : has_only_integers) {
    if (std::ranges::count(columns_, name, &Column::name) != 0) continue;
    columns_.push_back(
        {{name, "", is_integer ? DType::kInt64 : DType::kString}, Column::Origin::kFolder});
  }
}

Columns Dataset::columns() const {
  Columns all;
  for (const Column& column : columns_) all.push_back(&column);
  return all;
}

bool Dataset::has_folders() const {
  return std::ranges::count(columns_, Column::Origin::kFolder, &Column::origin) != 0 ||
         std::ranges::any_of(parts_, [&](const PartPath& path) {
           return path.relative.parent_path() != parts_.front().relative.parent_path();
         });
}

std::string Dataset::layout() const {
  if (!input_->is_folder()) return "Parquet";
  return "Parquet in " + Counted(parts_.size() + empty_parts_, "part", "parts");
}

absl::Status Dataset::CheckAlike(const Part& part, const std::vector<WantedColumn>& wanted,
                                 std::string_view columns_option) const {
  const std::string first = parts_.front().relative.string();
  for (const auto& [column, dtype, is_typed, shape, fill] : wanted) {
    if (column->origin == Column::Origin::kFolder || column->origin == Column::Origin::kRowNumber) {
      continue;
    }
    const Column* const own = part.Find(column->name);
    if (own == nullptr) {
      return InvalidArgument("it lacks the column {} of {}", Quoted(column->name), first);
    }
    const bool converts = own->dtype && (is_typed || own->dtype == column->dtype ||
                                         (IsInteger(*own->dtype) && IsInteger(dtype)));
    if (!converts || own->shape.size() != column->shape.size()) {
      return InvalidArgument("its column {} is {}, but in {} it is {}", Quoted(column->name),
                             own->TypeName(), first, column->TypeName());
    }
  }
  std::set<std::string_view> known;
  for (const Column& column : columns_) known.insert(column.name);
  Columns extra;
  for (const Column& column : part.columns()) {
    if (!column.is_index && !known.contains(column.name)) extra.push_back(&column);
  }
  if (extra.empty() || columns_option.empty()) return absl::OkStatus();
  return InvalidArgument("it has {}, which {} lacks; choose with {}", Listed(extra), first,
                         columns_option);
}

absl::Status Dataset::Read(std::vector<WantedColumn> wanted, std::string_view columns_option,
                           Sink sink) {
  double total = 0;
  for (const PartPath& each : parts_) {
    RETURN_IF_ERROR(VisitPart(each, [&](const Part& part, const PartPath&) {
      total += static_cast<double>(part.rows());
      RETURN_IF_ERROR(CheckAlike(part, wanted, columns_option));
      return RowBytes(part, wanted).status();
    }));
  }
  int64_t done = 0;
  for (const PartPath& each : parts_) {
    RETURN_IF_ERROR(VisitPart(each, [&](const Part& part, const PartPath& path) {
      // A part may have been written again since it was checked.
      RETURN_IF_ERROR(CheckAlike(part, wanted, columns_option));
      return ReadPart(part, path, done, wanted, [&](std::vector<Tensor> batch) {
        done += batch.front().shape()[0];
        input_->SetFractionRead(static_cast<double>(done) / total);
        return sink(std::move(batch));
      });
    }));
  }
  return absl::OkStatus();
}

}  // namespace tensorops::cli::parquet
