#include "client/cli/io/type_names.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <array>

#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

constexpr std::array<std::pair<DType, std::string_view>, 16> kNames = {{
    {DType::kFloat, "float32"},
    {DType::kDouble, "float64"},
    {DType::kHalf, "float16"},
    {DType::kBfloat16, "bfloat16"},
    {DType::kInt8, "int8"},
    {DType::kInt16, "int16"},
    {DType::kInt32, "int32"},
    {DType::kInt64, "int64"},
    {DType::kUint8, "uint8"},
    {DType::kUint16, "uint16"},
    {DType::kUint32, "uint32"},
    {DType::kUint64, "uint64"},
    {DType::kBool, "bool"},
    {DType::kComplex64, "complex64"},
    {DType::kComplex128, "complex128"},
    {DType::kString, "string"},
}};

}  // namespace

std::string_view NameOf(DType dtype) {
  for (const auto& [candidate, name] : kNames) {
    if (candidate == dtype) return name;
  }
  return DTypeName(dtype);
}

std::string NameOf(const TensorSpec& spec) {
  if (spec.shape.empty()) return std::string(NameOf(spec.dtype));
  return fmt::format("{}[{}]", NameOf(spec.dtype), fmt::join(spec.shape, ","));
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  std::vector<std::string_view> known;
  for (const auto& [dtype, candidate] : kNames) {
    if (name == candidate || name == DTypeName(dtype)) return dtype;
    known.push_back(candidate);
  }
  return InvalidArgument("the dtype is {}, but needs to be one of {}", Quoted(name),
                         fmt::format("{}", fmt::join(known, ", ")));
}

absl::StatusOr<WrittenType> ParseType(std::string_view text) {
  const size_t open = text.ends_with(']') ? text.find('[') : text.npos;
  WrittenType type;
  ASSIGN_OR_RETURN(type.dtype, ParseDType(text.substr(0, open)));
  if (open != text.npos) {
    ASSIGN_OR_RETURN(type.shape, ParseSizes(text.substr(open + 1, text.size() - open - 2)));
  }
  return type;
}

absl::StatusOr<Shape> ParseSizes(std::string_view text) {
  std::vector<std::string> sizes = SplitList(text);
  if (sizes.back().empty()) sizes.pop_back();
  Shape shape;
  for (const std::string& size : sizes) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) {
      return InvalidArgument("the shape has the size {}, but needs whole numbers", Quoted(size));
    }
  }
  RETURN_IF_ERROR(CountElements(shape).status());
  return shape;
}

absl::StatusOr<Combiner> ParseCombiner(std::string_view place, std::string_view name) {
  if (name == "sum") return Combiner::kSum;
  if (name == "mean") return Combiner::kMean;
  return InvalidArgument("{} is {}, but needs to be sum or mean", place, Quoted(name));
}

std::vector<std::string> SplitList(std::string_view text, char separator) {
  std::vector<std::string> parts = absl::StrSplit(std::string(text), separator);
  for (std::string& part : parts) absl::StripAsciiWhitespace(&part);
  return parts;
}

}  // namespace tensorops::cli
