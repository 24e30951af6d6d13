#include "client/formats/parquet/column_tensors.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "client/io/cells.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops::cli::parquet {
namespace {

// CellParser takes a long number that ends in ".0" for a float that has lost digits.
Tensor WithoutZeroFractions(const Tensor& decimals) {
  std::vector<std::string_view> texts;
  texts.reserve(decimals.size());
  for (const std::string_view text : decimals.values<std::string_view>()) {
    const size_t last = text.find_last_not_of('0');
    texts.push_back(last != text.npos && text[last] == '.' ? text.substr(0, last) : text);
  }
  return Tensor::Vector<std::string_view>(texts);
}

absl::StatusOr<Tensor> ConvertExactly(Tensor elements, bool is_decimal, DType dtype,
                                      CellParser::Locate locate) {
  const DType from = elements.dtype();
  if (from == dtype) return elements;
  if (is_decimal && IsInteger(dtype)) elements = WithoutZeroFractions(elements);
  if (from == DType::kBool && IsReal(dtype)) {
    ASSIGN_OR_RETURN(elements,
                     Tensor::FromBytes(DType::kUint8, elements.shape(), elements.bytes()));
  }
  if (dtype == DType::kString && !IsInteger(from) && elements.size() != 0) {
    return InvalidArgument("{} is {}, but only integers are taken for strings", locate(0),
                           ElementText(elements, 0));
  }
  ASSIGN_OR_RETURN(Tensor converted, Convert(elements, dtype, Conversion::kImplicit, locate));
  if (from != DType::kString || is_decimal || !IsInteger(dtype)) return converted;
  // "007" and "7" are different ids.
  for (size_t i = 0; i < elements.size(); ++i) {
    const std::string_view text = elements.values<std::string_view>()[i];
    if (ElementText(converted, i) == text) continue;
    return InvalidArgument("{} is {}, which {} cannot hold", locate(i), Quoted(text),
                           NameOf(dtype));
  }
  return converted;
}

absl::StatusOr<Tensor> Pad(const Rows& rows, const Tensor& elements, int64_t width,
                           const std::string& fill_text, const std::string& name) {
  const Cell cell = {fill_text};
  ASSIGN_OR_RETURN(const Tensor fill,
                   CellParser({.dtype = elements.dtype()}).Parse({&cell, 1}, {}, [&](size_t) {
                     return "the fill of column " + Quoted(name);
                   }));
  TensorBuilder builder(elements.dtype(), {std::ssize(rows.lengths), width},
                        rows.lengths.size() * static_cast<size_t>(width));
  VisitDType(elements.dtype(), [&]<typename T>(T) {
    auto from = elements.values<T>().begin();
    auto to = builder.values<T>().begin();
    for (const int64_t length : rows.lengths) {
      to = std::fill_n(std::copy_n(from, length, to), width - length, fill.values<T>()[0]);
      from += length;
    }
  });
  if (elements.dtype() != DType::kString) return std::move(builder).Finish();
  return std::move(builder).Finish(std::make_shared<std::pair<Tensor, Tensor>>(elements, fill));
}

}  // namespace

absl::StatusOr<Tensor> ToTensor(const Rows& rows, const Column& column, int64_t first_row,
                                WantedColumn& wanted) {
  const auto locate_row = [&](size_t row) {
    return RowLocation(column.name, first_row + static_cast<int64_t>(row));
  };
  const absl::StatusOr<Tensor> converted =
      ConvertExactly(rows.elements, column.elements.is_decimal, wanted.dtype,
                     [&](size_t element) { return locate_row(rows.RowOf(element)); });
  if (!converted.ok() && column.elements.is_decimal && !wanted.is_typed) {
    return InvalidArgument("{}; give the column a type, such as uint64 or string",
                           MessageOf(converted.status()));
  }
  ASSIGN_OR_RETURN(Tensor elements, converted);
  if (wanted.fill && wanted.shape) {
    if (column.shape.size() != 1) {
      return InvalidArgument("the column {} is {}, but padding needs lists of numbers or strings",
                             Quoted(column.name), column.TypeName());
    }
    const int64_t width = wanted.shape->front();
    for (size_t row = 0; row < rows.lengths.size(); ++row) {
      if (rows.lengths[row] <= width) continue;
      return InvalidArgument("{} has {} elements, but is padded to {}", locate_row(row),
                             rows.lengths[row], width);
    }
    return Pad(rows, elements, width, *wanted.fill, column.name);
  }
  if (rows.lengths.empty()) return elements;

  const bool is_fixed = std::ranges::count(column.shape, -1) == 0;
  const int64_t length = is_fixed || !wanted.shape ? rows.lengths.front() : wanted.shape->front();
  for (size_t row = 0; row < rows.lengths.size(); ++row) {
    if (rows.lengths[row] == length) continue;
    return InvalidArgument("{} has {} elements, but the first row has {}", locate_row(row),
                           rows.lengths[row], length);
  }
  if (length == 0) return InvalidArgument("{} has no elements", locate_row(0));
  const Shape shape = is_fixed ? column.shape : Concatenate({length}, rows.item_shape);
  if (!wanted.shape) wanted.shape = shape;
  if (shape != *wanted.shape) {
    return InvalidArgument("{} has the shape {}, but the first row has {}", locate_row(0),
                           ShapeText(shape), ShapeText(*wanted.shape));
  }
  return elements.Reshape(Concatenate({std::ssize(rows.lengths)}, shape));
}

bool IsPlainInteger(std::string_view text) {
  int64_t number = 0;
  return absl::SimpleAtoi(text, &number) && std::to_string(number) == text;
}

}  // namespace tensorops::cli::parquet
