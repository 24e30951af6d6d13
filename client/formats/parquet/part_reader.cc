#include "client/formats/parquet/part_reader.h"

#include <algorithm>

#include "client/formats/format.h"
#include "core/base/status.h"

namespace tensorops::cli::parquet {
namespace {

// A run's levels and values stay in the cache, however many columns are read.
constexpr size_t kEntriesInAllRuns = 16 << 10;
constexpr size_t kShortestRun = 256;

const Column& ColumnIn(const Part& part, const WantedColumn& wanted) {
  const Column::Origin origin = wanted.column->origin;
  const bool is_in_file = origin == Column::Origin::kStored || origin == Column::Origin::kRange;
  return is_in_file ? *part.Find(wanted.column->name) : *wanted.column;
}

absl::Status CheckDense(const Part& part, const Column& column, const pq::Leaf& kinds) {
  double decoded = 0;
  RowReader reader(part, column.name, kinds, kEntriesInAllRuns, decoded);
  for (int64_t done = 0;;) {
    ASSIGN_OR_RETURN(const size_t count, reader.Fill(kEntriesInAllRuns));
    if (count == 0 || done > part.rows()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Rows rows, reader.Take(count));
    for (size_t i = 0; i < rows.elements.size(); ++i) {
      if (rows.elements.values<int32_t>()[i] == 1) continue;
      return InvalidArgument("{} is a sparse vector",
                             RowLocation(column.name, done + static_cast<int64_t>(rows.RowOf(i))));
    }
    done += static_cast<int64_t>(count);
  }
}

// Of a column that is not stored. `first` counts from the start of the part.
absl::StatusOr<Rows> ImpliedRows(const Column& column, const PartPath& path, int64_t rows_before,
                                 int64_t first, size_t count) {
  if (column.origin == Column::Origin::kFolder) {
    const auto value = path.partition.find(column.name);
    if (value == path.partition.end() || !value->second) {
      return InvalidArgument("{} is null", RowLocation(column.name, first));
    }
    return Rows{
        Tensor::Vector<std::string_view>(std::vector<std::string_view>(count, *value->second))};
  }
  if (column.origin == Column::Origin::kRowNumber) first += rows_before;
  // The product may overflow where the sum does not.
  auto number = static_cast<uint64_t>(column.start) +
                static_cast<uint64_t>(first) * static_cast<uint64_t>(column.step);
  std::vector<int64_t> numbers(count);
  for (int64_t& each : numbers) {
    each = static_cast<int64_t>(number);
    number += static_cast<uint64_t>(column.step);
  }
  return Rows{Tensor::Vector<int64_t>(numbers)};
}

}  // namespace

absl::StatusOr<double> RowBytes(const Part& part, const std::vector<WantedColumn>& wanted) {
  const double rows = std::max(static_cast<double>(part.rows()), 1.0);
  double decoded = 0;
  double padded = 0;
  for (const WantedColumn& each : wanted) {
    const Column& column = ColumnIn(part, each);
    decoded += column.origin == Column::Origin::kStored
                   ? std::max(rows, part.reader().DecodedBytes(column.elements))
                   : rows * sizeof(int64_t);
    if (each.fill && each.shape) {
      padded +=
          static_cast<double>(static_cast<size_t>(each.shape->front()) * ElementBytes(each.dtype));
    }
  }
  RETURN_IF_ERROR(part.CheckDecodedSize(decoded));
  if (decoded / rows <= kLargestRowBytes) return decoded / rows + padded;
  return InvalidArgument("a row takes {:.0f} bytes, but the limit is {}", decoded / rows,
                         kLargestRowBytes);
}

absl::Status ReadPart(const Part& part, const PartPath& path, int64_t rows_before,
                      std::vector<WantedColumn>& wanted,
                      absl::FunctionRef<absl::Status(std::vector<Tensor>)> sink) {
  ASSIGN_OR_RETURN(const double row_bytes, RowBytes(part, wanted));
  const auto batch_rows = static_cast<int64_t>(kBatchBytes / row_bytes) + 1;
  double decoded = 0;
  Columns columns;
  // Null for a column that is not stored.
  std::vector<std::unique_ptr<RowReader>> readers(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Column& column = *columns.emplace_back(&ColumnIn(part, wanted[i]));
    if (column.origin != Column::Origin::kStored) continue;
    if (column.vector_kinds) RETURN_IF_ERROR(CheckDense(part, column, *column.vector_kinds));
    readers[i] = std::make_unique<RowReader>(
        part, column.name, column.elements,
        std::max(kShortestRun, kEntriesInAllRuns / wanted.size()), decoded);
  }

  for (int64_t first = 0;;) {
    auto count = static_cast<size_t>(std::min(batch_rows, part.rows() - first));
    for (const auto& reader : readers) {
      if (reader == nullptr) continue;
      ASSIGN_OR_RETURN(const size_t ready, reader->Fill(std::max<size_t>(count, 1)));
      if ((ready == 0) != (count == 0)) {
        return InvalidArgument("its footer counts {} rows, but it has {}", part.rows(),
                               ready == 0 ? std::to_string(first) : "more");
      }
      count = std::min(count, ready);
    }
    if (count == 0) return absl::OkStatus();
    std::vector<Tensor> batch;
    for (size_t i = 0; i < wanted.size(); ++i) {
      ASSIGN_OR_RETURN(const Rows rows,
                       readers[i] ? readers[i]->Take(count)
                                  : ImpliedRows(*columns[i], path, rows_before, first, count));
      ASSIGN_OR_RETURN(batch.emplace_back(), ToTensor(rows, *columns[i], first, wanted[i]));
    }
    RETURN_IF_ERROR(sink(std::move(batch)));
    first += static_cast<int64_t>(count);
  }
}

}  // namespace tensorops::cli::parquet
