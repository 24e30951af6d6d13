#include "client/formats/parquet/map_columns.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/visit.h"

namespace tensorops::cli::parquet {
namespace {

constexpr std::string_view kKeyAdvice =
    "name it with --key-columns, or number the rows from 0 with --key-columns 0";

const Column* RowNumbers() {
  static const auto* const column = new Column{{"", "", DType::kInt64}, Column::Origin::kRowNumber};
  return column;
}

template <typename Predicate>
Columns Where(Columns columns, Predicate holds) {
  std::erase_if(columns, [&](const Column* column) { return !std::invoke(holds, *column); });
  return columns;
}

Columns Without(const Columns& columns, const Columns& taken) {
  const std::set<const Column*> lookup(taken.begin(), taken.end());
  return Where(columns, [&](const Column& column) { return !lookup.contains(&column); });
}

bool IsInFolderNames(const Column& column) { return column.origin == Column::Origin::kFolder; }
bool IsString(const Column& column) { return column.dtype == DType::kString; }

bool IsNamedAsId(const Column& column) {
  const std::string name = absl::AsciiStrToLower(column.name);
  return name == "id" || name.ends_with("_id") || name.ends_with(" id");
}

bool IsNamedAsKey(const Column& column) {
  return (column.is_index && column.is_named) || IsNamedAsId(column);
}

// pandas turns a column of ids into floats if one is missing.
bool CanBeId(const Column& column) {
  return column.dtype && !column.is_list() &&
         (IsInteger(*column.dtype) || IsString(column) || IsNamedAsId(column));
}

// Columns of one kind can be the elements of one value.
enum class Kind { kInteger, kFloat, kBool, kString, kList, kOther };

Kind KindOf(DType dtype) {
  if (IsReal(dtype)) return IsInteger(dtype) ? Kind::kInteger : Kind::kFloat;
  return dtype == DType::kBool ? Kind::kBool : Kind::kString;
}

Kind KindOf(const Column& column) {
  if (!column.dtype) return Kind::kOther;
  return column.is_list() ? Kind::kList : KindOf(*column.dtype);
}

// The positions from 1 that "3" or "2-5" stands for. pandas names columns by number, from 0, and a
// range of such names means them.
std::optional<std::pair<size_t, size_t>> FindRange(const Columns& columns, std::string_view text) {
  const std::vector<std::string> ends = SplitList(text, '-');
  if (ends.empty() || ends.size() > 2) return std::nullopt;
  const auto position = [&](const std::string& name) {
    return static_cast<size_t>(std::ranges::find(columns, name, &Column::name) - columns.begin()) +
           1;
  };
  size_t first = position(ends.front());
  size_t last = position(ends.back());
  if (std::max(first, last) > columns.size() &&
      !(absl::SimpleAtoi(ends.front(), &first) && absl::SimpleAtoi(ends.back(), &last))) {
    return std::nullopt;
  }
  if (first < 1 || first > last || last > columns.size()) return std::nullopt;
  return std::pair(first, last);
}

// The option's list was cut at commas and trimmed, so a name with commas or outer spaces is matched
// by its pieces.
const Column* TakeName(const Columns& columns, std::span<const std::string>& items) {
  const Column* found = nullptr;
  size_t taken = 0;
  for (const Column* const column : columns) {
    if (column->name.find(items.front()) == std::string::npos) continue;
    const std::vector<std::string> pieces = SplitList(column->name);
    const bool is_better = pieces.size() > taken || (taken == 1 && column->name == items.front());
    if (is_better && pieces.size() <= items.size() &&
        std::ranges::equal(pieces, items.first(pieces.size()))) {
      found = column;
      taken = pieces.size();
    }
  }
  items = items.subspan(taken);
  return found;
}

absl::StatusOr<Columns> Named(const Columns& columns, const Selection& selection) {
  Columns chosen;
  for (std::span<const std::string> items = selection.columns; !items.empty();) {
    if (const Column* const column = TakeName(columns, items)) {
      chosen.push_back(column);
      continue;
    }
    const auto range = FindRange(columns, items.front());
    if (!range) {
      return InvalidArgument("{} has {}, but the {} columns are {}", selection.columns_option,
                             Quoted(items.front()), columns.size(), Listed(columns));
    }
    for (size_t i = range->first; i <= range->second; ++i) chosen.push_back(columns[i - 1]);
    items = items.subspan(1);
  }
  return chosen;
}

// `rest` are the columns that were not chosen as `values`.
absl::StatusOr<Columns> GuessKeys(Columns rest, const Columns& values) {
  Columns index = Where(rest, &Column::is_index);
  if (!index.empty() && Where(index, &Column::is_named) == index) return index;
  Columns fit = Where(rest, CanBeId);
  if (fit.empty() && rest.size() + values.size() == 1 &&
      (rest.empty() ? values : rest)[0]->is_list()) {
    return Columns{RowNumbers()};
  }
  // Filtering a DataFrame leaves an unnamed index of row numbers, so an id column is preferred.
  const bool has_id = !Where(fit, IsNamedAsId).empty();
  if (has_id && Where(index, IsString).empty()) {
    rest = Without(rest, index);
    fit = Without(fit, std::exchange(index, {}));
  }
  if (!fit.empty() && fit[0] == rest[0] && index.empty()) {
    // The other candidates then join the value, which is refused unless they are all alike.
    const bool leads = values.empty() && (!has_id || IsNamedAsId(*fit[0]) || IsString(*fit[0]));
    if (leads || fit.size() == 1) return Columns{fit[0]};
  }
  // A count or a label beside floats could be the value, and one of the floats the id.
  if (fit.size() == 1 && (fit[0]->is_index || IsString(*fit[0]) || IsNamedAsId(*fit[0]) ||
                          Where(rest, &Column::is_list).size() + 1 == rest.size())) {
    return fit;
  }
  if (fit.size() < 2) {
    return InvalidArgument("no column is plainly the key; {}. It has {}", kKeyAdvice, Listed(rest));
  }
  return InvalidArgument(
      "the key could be any of {}{}; {}", Listed(fit),
      index.empty() ? "" : fmt::format(", where {} is pandas's unnamed index", Listed(index)),
      kKeyAdvice);
}

// Goes only by names: partitioning by the key leaves some other column first in the files.
absl::StatusOr<Columns> GuessKeysInFolders(const Columns& rest, const Columns& values) {
  const Columns in_names = Where(rest, IsInFolderNames);
  const Columns stored = Without(rest, in_names);
  if (!Where(stored, IsNamedAsKey).empty() && Where(in_names, IsNamedAsKey).empty()) {
    ASSIGN_OR_RETURN(Columns keys, GuessKeys(stored, values));
    if (Where(keys, IsNamedAsKey) == keys) return keys;
  }
  return InvalidArgument("the key may be in the folders' names{} or among the columns {}; {}",
                         in_names.empty() ? "" : fmt::format(", which hold {},", Listed(in_names)),
                         Listed(stored), kKeyAdvice);
}

absl::StatusOr<Columns> ChooseKeys(const Columns& columns, const Selection& selection,
                                   const Columns& values, bool has_folders) {
  if (int number = 0; selection.columns.size() == 1 &&
                      absl::SimpleAtoi(selection.columns[0], &number) && number == 0) {
    return Columns{RowNumbers()};
  }
  if (!selection.columns.empty()) return Named(columns, selection);
  const Columns rest = Without(columns, values);
  Columns named = Where(rest, [](const Column& column) { return column.name == "key"; });
  if (!named.empty()) return named;
  return has_folders ? GuessKeysInFolders(rest, values) : GuessKeys(rest, values);
}

absl::StatusOr<Columns> OtherColumns(const Columns& columns, const Columns& keys) {
  Columns others = Where(Without(columns, keys), [](const Column& column) {
    return !column.is_index && !IsInFolderNames(column);
  });
  const std::string key = keys[0] == RowNumbers() ? "the row number" : Listed(keys);
  if (others.empty())
    return InvalidArgument("no column is left for the value, after the key {}", key);
  // The first column of each kind, and a second list.
  std::multiset<Kind> kinds;
  std::vector<std::string> examples;
  for (const Column* const column : others) {
    const Kind kind = KindOf(*column);
    if (kinds.count(kind) == (kind == Kind::kList ? 2 : 1)) continue;
    kinds.insert(kind);
    examples.push_back(fmt::format("{} ({:.80})", Quoted(column->name), column->TypeName()));
  }
  if (examples.size() == 1) return others;
  return InvalidArgument(
      "beside the key, {}, there are columns that do not make one value: {}; choose with "
      "--value-columns or --key-columns",
      key, fmt::join(examples, ", "));
}

absl::Status CheckLoadable(const Columns& columns, const Columns& side, std::string_view option) {
  std::multiset<std::string_view> names;
  for (const Column* const column : columns) names.insert(column->name);
  for (const Column* const column : side) {
    if (!column->dtype) {
      return InvalidArgument("the column {} is {}, which a map cannot hold; choose others with {}",
                             Quoted(column->name), column->type_name, option);
    }
    if (names.count(column->name) > 1) {
      return InvalidArgument("several columns are named {}", Quoted(column->name));
    }
  }
  return absl::OkStatus();
}

bool IsSigned(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return std::is_signed_v<T>; });
}

// The narrowest dtype that holds the values of both, if they are of one kind.
std::optional<DType> CommonDType(DType left, DType right) {
  if (left == right) return left;
  if (KindOf(left) != KindOf(right)) return std::nullopt;
  const auto holds = [](DType wide, DType narrow) {
    return wide == narrow ||
           (KindOf(wide) == KindOf(narrow) && ElementBytes(wide) > ElementBytes(narrow) &&
            (IsFloat(wide) || IsSigned(wide) || !IsSigned(narrow)));
  };
  for (const DType dtype :
       {left, right, DType::kInt16, DType::kInt32, DType::kInt64, DType::kFloat}) {
    if (holds(dtype, left) && holds(dtype, right)) return dtype;
  }
  return std::nullopt;
}

}  // namespace

DType OwnDType(const Column& column) {
  const DType stored = column.dtype.value_or(DType::kFloat);
  return column.recorded.empty() ? stored : ParseDType(column.recorded).value_or(stored);
}

absl::StatusOr<MapColumns> ChooseMapColumns(const Columns& columns, const MapSelection& selection,
                                            bool has_folders) {
  MapColumns chosen;
  ASSIGN_OR_RETURN(chosen.values, Named(columns, selection.values));
  ASSIGN_OR_RETURN(chosen.keys, ChooseKeys(columns, selection.keys, chosen.values, has_folders));
  if (chosen.values.empty()) {
    ASSIGN_OR_RETURN(chosen.values, OtherColumns(columns, chosen.keys));
  }
  RETURN_IF_ERROR(CheckLoadable(columns, chosen.keys, "--key-columns"));
  RETURN_IF_ERROR(CheckLoadable(columns, chosen.values, "--value-columns"));
  for (const Column* const key : chosen.keys) {
    if (!IsFloat(OwnDType(*key)) || selection.keys.type.dtype || !key->recorded.empty()) continue;
    return InvalidArgument(
        "the key column {} holds floats, which may be ids that have lost digits; if they are "
        "whole, give --key-type int64",
        Quoted(key->name));
  }
  return chosen;
}

absl::StatusOr<DType> ChooseDType(const Columns& side, const TypeChoice& choice) {
  if (choice.dtype) return *choice.dtype;
  if (choice.expected_dtype && side[0]->recorded.empty()) return *choice.expected_dtype;
  DType dtype = OwnDType(*side[0]);
  for (const Column* const column : side) {
    const std::optional<DType> common = CommonDType(dtype, OwnDType(*column));
    if (!common) {
      return InvalidArgument("the columns {} differ in type; choose with {}", Listed(side),
                             choice.option);
    }
    dtype = *common;
  }
  return dtype;
}

}  // namespace tensorops::cli::parquet
