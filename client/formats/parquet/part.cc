#include "client/formats/parquet/part.h"

#include <absl/numeric/int128.h>
#include <absl/strings/numbers.h>
#include <dlfcn.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "client/io/literal.h"
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli::parquet {
namespace {

// A file may decode to this multiple of its size, or to a fixed number of bytes if that is more.
constexpr uint64_t kGreatestExpansion = 1000;
constexpr uint64_t kAlwaysAllowedBytes = 256 * kMiB;

uint64_t AllowedBytes(uint64_t file_size) {
  return std::max(kAlwaysAllowedBytes, kGreatestExpansion * file_size);
}

// "Unnamed: 0" is what pandas calls an index that has been through CSV.
bool NamesUnnamedIndex(std::string_view name) {
  return name.starts_with("__index_level_") || name == "__null_dask_index__" ||
         name == "Unnamed: 0";
}

absl::Status DamagedPandasMetadata() { return InvalidArgument("its pandas metadata is damaged"); }

// Reading stops at that member, since those after it may have Python's NaN, which is not JSON.
absl::StatusOr<Literal> IndexColumnsOf(const std::string& metadata) {
  std::optional<Literal> found;
  Input input = Input::FromBytes("", metadata.empty() ? "{}" : metadata);
  const absl::Status read = ForEachJsonItem(input, [&](Literal::Kind, Literal member) {
    if (member.name != "index_columns") return absl::OkStatus();
    found = std::move(member);
    return absl::CancelledError();
  });
  if (!found && !read.ok()) return DamagedPandasMetadata();
  return found.value_or(Literal());
}

// Nothing if the range holds no keys: it only numbers the rows, or a tool that filtered them has
// copied its description unchanged.
absl::StatusOr<std::optional<Column>> RangeColumn(const Literal& index, int64_t rows) {
  Column column = {{"__index_level_0__", "", DType::kInt64}, Column::Origin::kRange, true, false};
  int64_t stop = 0;
  int numbers = 0;
  for (const Literal& member : index.items) {
    if (member.name == "start") numbers += absl::SimpleAtoi(member.text, &column.start);
    if (member.name == "stop") numbers += absl::SimpleAtoi(member.text, &stop);
    if (member.name == "step") numbers += absl::SimpleAtoi(member.text, &column.step);
    if (member.name == "name" && member.kind != Literal::Kind::kNull) {
      column.name = member.text;
      column.is_named = true;
    }
  }
  if (numbers != 3 || column.step == 0) return DamagedPandasMetadata();
  const absl::int128 span = absl::int128(stop) - column.start;
  const bool fits = (span + column.step - (column.step > 0 ? 1 : -1)) / column.step == rows;
  const bool only_counts = !column.is_named && column.start == 0 && (column.step == 1 || rows < 2);
  return fits && !only_counts ? std::optional(column) : std::nullopt;
}

}  // namespace

absl::StatusOr<const pq::Library*> Library() {
  static const auto library = []() -> absl::StatusOr<const pq::Library*> {
    void* const module = dlopen("libtensorops_parquet.so", RTLD_LAZY | RTLD_LOCAL);
    const void* const symbol = module == nullptr ? nullptr : dlsym(module, pq::kLibrarySymbol);
    if (symbol != nullptr) return static_cast<const pq::Library*>(symbol);
    return Error(absl::StatusCode::kFailedPrecondition, "the Parquet module cannot be loaded: {}",
                 dlerror());
  }();
  return library;
}

std::string Column::TypeName() const {
  if (!dtype) return type_name;
  std::string text;
  for (size_t axis = 0; axis < shape.size(); ++axis) text += "list of ";
  return text.append(NameOf(*dtype));
}

std::string Listed(const Columns& columns) {
  constexpr size_t kShown = 6;
  std::vector<std::string> names;
  for (const Column* const column : columns) names.push_back(Quoted(column->name));
  if (names.size() > kShown) {
    names.erase(names.begin() + kShown - 1, names.end() - 1);
    names[kShown - 2] = "...";
  }
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
}

absl::StatusOr<Part> Part::Open(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view magic, input.Peek(4));
  if (magic != "PAR1" && magic != "PARE") return InvalidArgument("it is not Parquet");
  if (!input.can_seek()) {
    return InvalidArgument("it is Parquet, which is read from its end, so not from a pipe or gzip");
  }
  Part part;
  part.size_ = input.size().value_or(0);
  ASSIGN_OR_RETURN(const pq::Library* const library, Library());
  ASSIGN_OR_RETURN(part.reader_, library->read({part.size_, std::bind_front(&Input::ReadAt, &input),
                                                static_cast<int64_t>(AllowedBytes(part.size_))}));
  for (const pq::Field& field : part.reader_->fields()) {
    const bool is_unnamed = NamesUnnamedIndex(field.name);
    part.columns_.push_back({field, Column::Origin::kStored, is_unnamed, !is_unnamed});
  }
  RETURN_IF_ERROR(part.MarkPandasIndex());
  return part;
}

absl::Status Part::MarkPandasIndex() {
  ASSIGN_OR_RETURN(const Literal indexes, IndexColumnsOf(reader_->Metadata("pandas")));
  for (const Literal& index : indexes.items) {
    if (index.kind == Literal::Kind::kString) {
      for (Column& column : columns_) column.is_index |= column.name == index.text;
      continue;
    }
    ASSIGN_OR_RETURN(const std::optional<Column> range, RangeColumn(index, rows()));
    if (range && Find(range->name) == nullptr) columns_.push_back(*range);
  }
  return absl::OkStatus();
}

const Column* Part::Find(const std::string& name) const {
  const auto found = std::ranges::find(columns_, name, &Column::name);
  return found == columns_.end() ? nullptr : &*found;
}

absl::Status Part::CheckDecodedSize(double bytes) const {
  if (bytes <= static_cast<double>(AllowedBytes(size_))) return absl::OkStatus();
  return InvalidArgument(
      "its {} bytes would expand to {:.0f} or more, but the limit is {} times; if that is right, "
      "write it in smaller parts",
      size_, bytes, kGreatestExpansion);
}

}  // namespace tensorops::cli::parquet
