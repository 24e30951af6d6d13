#include "core/pipeline/reference.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <charconv>
#include <memory>

#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops {
namespace {

constexpr size_t kMaxNameLength = 128;

bool IsName(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameLength &&
         std::all_of(name.begin(), name.end(), [](char c) {
           return absl::ascii_isalnum(static_cast<unsigned char>(c)) || c == '_';
         });
}

// Takes what follows the first `separator` off `text`, with the separator, and gives it.
std::optional<std::string_view> CutAt(std::string_view& text, std::string_view separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = text.substr(at + separator.size());
  text = text.substr(0, at);
  return rest;
}

std::optional<Reference> ParseParts(std::string_view text) {
  Reference reference{text};
  if (std::optional<std::string_view> column = CutAt(reference.source, "[...,")) {
    if (!column->ends_with(']')) return std::nullopt;
    column->remove_suffix(1);
    if (column->starts_with(' ')) column->remove_prefix(1);
    reference.column = ParseIndex(*column);
    if (!reference.column) return std::nullopt;
  }
  if (const std::optional<std::string_view> field = CutAt(reference.source, ".")) {
    reference.field = *field;
    if (const std::optional<std::string_view> element = CutAt(reference.field, ".")) {
      reference.element = ParseIndex(*element);
      if (!reference.element) return std::nullopt;
    }
    if (!IsName(reference.field)) return std::nullopt;
  }
  return IsName(reference.source) ? std::optional(reference) : std::nullopt;
}

}  // namespace

absl::Status CheckPipelineName(std::string_view field, std::string_view name) {
  if (IsName(name)) return absl::OkStatus();
  return InvalidArgument("{} is {}, but needs 1 to {} of the characters A-Z a-z 0-9 _", field,
                         Quoted(name), kMaxNameLength);
}

std::optional<size_t> ParseIndex(std::string_view text) {
  uint32_t index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  if (!whole || (text.size() > 1 && text[0] == '0')) return std::nullopt;
  return index;
}

absl::StatusOr<Reference> Reference::Parse(std::string_view text) {
  if (const std::optional<Reference> reference = ParseParts(text)) return *reference;
  return InvalidArgument(
      "{} is not a reference, such as price, bin.output, merge.output.2 or price[...,3]",
      Quoted(text));
}

absl::Status CheckColumn(const Shape& shape, size_t column) {
  if (!shape.empty() && (shape.back() == -1 || column < static_cast<size_t>(shape.back()))) {
    return absl::OkStatus();
  }
  return InvalidArgument("the shape {} has no column {}", ShapeText(shape), column);
}

absl::StatusOr<Tensor> TakeColumn(const Tensor& tensor, size_t column, Budget& budget) {
  const Shape& shape = tensor.shape();
  RETURN_IF_ERROR(CheckColumn(shape, column));
  ASSIGN_OR_RETURN(TensorBuilder taken,
                   TensorBuilder::Create("the column", tensor.dtype(),
                                         Shape(shape.begin(), shape.end() - 1), budget));
  VisitDType(tensor.dtype(), [&, columns = static_cast<size_t>(shape.back())]<typename T>(T) {
    const std::span<const T> from = tensor.values<T>();
    const std::span<T> to = taken.values<T>();
    for (size_t row = 0; row < to.size(); ++row) to[row] = from[row * columns + column];
  });
  if (tensor.dtype() != DType::kString) return std::move(taken).Finish();
  return std::move(taken).Finish(std::make_shared<Tensor>(tensor));
}

}  // namespace tensorops
