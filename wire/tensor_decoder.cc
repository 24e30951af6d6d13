#include "wire/tensor_decoder.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/packed_strings.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "wire/typed_field.h"

namespace tensorops::wire {
namespace {

template <typename T>
constexpr bool kIsComplex = requires(T element) {
  element.imag();
};

std::string FieldName(int number) {
  return std::string(v1::Tensor::descriptor()->FindFieldByNumber(number)->name());
}

// The number of a typed field, other than `expected`, that holds values. Zero if there is none.
int StrayField(const v1::Tensor& message, int expected) {
  int stray = 0;
  const auto check = [&]<typename... T>(T...) {
    const auto check_one = [&](const auto& field) {
      if (field.number != expected && !field.values.empty()) stray = field.number;
    };
    (check_one(TypedFieldOf<T>(message)), ...);
  };
  check(float{}, double{}, int32_t{}, int64_t{}, uint32_t{}, uint64_t{}, bool{}, Half{},
        std::complex<float>{}, std::complex<double>{}, std::string_view{});
  return stray;
}

absl::Status CheckRank(int axes) {
  if (static_cast<size_t>(axes) <= kMaxRank) return absl::OkStatus();
  return InvalidArgument("got {} axes, but at most {} are allowed", axes, kMaxRank);
}

absl::StatusOr<Shape> DecodeShape(const v1::TensorShape& message) {
  if (message.unknown_rank()) return InvalidArgument("unknown_rank is set, but a shape is needed");
  RETURN_IF_ERROR(CheckRank(message.dim_size()));
  Shape shape;
  for (const auto& dim : message.dim()) shape.push_back(dim.size());
  return shape;
}

// Copies a typed list to the front of `out`. Narrow types travel as int32, so they can overflow.
template <typename T, typename Values>
absl::Status ConvertList(const Values& values, std::span<T> out) {
  if constexpr (kIsComplex<T>) {
    std::copy(values.begin(), values.end(), reinterpret_cast<typename T::value_type*>(out.data()));
  } else if constexpr (sizeof(T) < sizeof(int32_t) && !std::is_same_v<T, bool>) {
    using Stored = std::conditional_t<kIs16BitFloat<T>, uint16_t, T>;
    for (int i = 0; i < values.size(); ++i) {
      const std::optional<Stored> element = ConvertNumber<Stored>(values[i]);
      if (!element) {
        return InvalidArgument("element {} is {}, but {} needs {} to {}", i, values[i],
                               DTypeName(DTypeOf<T>()), std::numeric_limits<Stored>::min(),
                               std::numeric_limits<Stored>::max());
      }
      out[static_cast<size_t>(i)] = T{*element};
    }
  } else {
    std::copy(values.begin(), values.end(), out.begin());
  }
  return absl::OkStatus();
}

}  // namespace

template <typename T>
absl::StatusOr<Tensor> TensorDecoder::DecodeList(std::string_view field, const v1::Tensor& message,
                                                 const Shape& shape, size_t size) {
  const auto list = TypedFieldOf<T>(message);
  const auto list_name = [&] { return fmt::format("{}.{}", field, FieldName(list.number)); };
  constexpr size_t kValuesEach = kIsComplex<T> ? 2 : 1;
  const auto value_count = static_cast<size_t>(list.values.size());
  if (value_count % kValuesEach != 0) {
    return InvalidArgument("{} has {} values, but needs pairs of real and imaginary parts",
                           list_name(), value_count);
  }
  const size_t given = value_count / kValuesEach;
  if (given > size || (given < size && short_lists_ == ShortLists::kRefuse)) {
    return InvalidArgument("{} has {} elements, but shape {} needs {}", list_name(), given,
                           ShapeText(shape), size);
  }

  ASSIGN_OR_RETURN(TensorBuilder builder,
                   TensorBuilder::Create(field, DTypeOf<T>(), shape, budget_));
  const std::span<T> elements = builder.values<T>();
  if (const absl::Status status = ConvertList(list.values, elements); !status.ok()) {
    return WithContext(list_name(), status);
  }
  const T padding = given == 0 ? T{} : elements[given - 1];
  std::fill_n(elements.data() + given, size - given, padding);
  if constexpr (std::is_same_v<T, std::string_view>) {
    Tensor tensor = std::move(builder).Finish(owner_);
    RETURN_IF_ERROR(budget_.Count(field, TextBytes(tensor)));
    return tensor;
  } else {
    return std::move(builder).Finish();
  }
}

// TensorFlow's form: each string's length as a varint, and then all their bytes.
absl::StatusOr<Tensor> TensorDecoder::UnpackStrings(std::string_view content, Shape shape,
                                                    size_t size) {
  const auto misfit = [&] {
    return InvalidArgument("got {} bytes, but {} needs {} lengths as varints, and then that text",
                           content.size(), TypeText(DType::kString, shape), size);
  };
  if (size > content.size()) return misfit();
  ASSIGN_OR_RETURN(TensorBuilder builder,
                   TensorBuilder::Create("strings", DType::kString, shape, budget_));
  const std::span strings = builder.values<std::string_view>();
  google::protobuf::io::CodedInputStream lengths(reinterpret_cast<const uint8_t*>(content.data()),
                                                 static_cast<int>(content.size()));
  // Where the text starts is known only after the last length.
  size_t text_bytes = 0;
  for (std::string_view& text : strings) {
    uint64_t length = 0;
    if (!lengths.ReadVarint64(&length) || length > content.size()) return misfit();
    text = content.substr(0, length);
    text_bytes += length;
  }
  const std::string_view all = content.substr(static_cast<size_t>(lengths.CurrentPosition()));
  if (all.size() != text_bytes) return misfit();
  PointAtText(all.data(), strings);
  return std::move(builder).Finish(owner_);
}

absl::StatusOr<Tensor> TensorDecoder::Decode(std::string_view field, const v1::Tensor& message,
                                             std::string_view content) {
  const std::optional<DType> dtype = DTypeFromNumber(message.dtype());
  if (!dtype) return DecodeDType(fmt::format("{}.dtype", field), message.dtype()).status();
  absl::StatusOr<Shape> shape = DecodeShape(message.tensor_shape());
  const absl::StatusOr<size_t> size = shape.ok() ? CountElements(*shape) : shape.status();
  if (!size.ok()) return WithContext(fmt::format("{}.tensor_shape", field), size.status());

  if (!content.empty()) {
    if (const int stray = StrayField(message, 0)) {
      return InvalidArgument("{} has both tensor_content and {}, but needs just one", field,
                             FieldName(stray));
    }
    RETURN_IF_ERROR(budget_.Count(field, content.size()));
    absl::StatusOr<Tensor> tensor =
        dtype == DType::kString ? UnpackStrings(content, *std::move(shape), *size)
                                : Tensor::FromBytes(*dtype, *std::move(shape), content, owner_);
    if (!tensor.ok()) return WithContext(fmt::format("{}.tensor_content", field), tensor.status());
    return tensor;
  }
  return VisitDType(*dtype, [&]<typename T>(T) -> absl::StatusOr<Tensor> {
    const int expected = TypedFieldOf<T>(message).number;
    if (const int stray = StrayField(message, expected)) {
      return InvalidArgument("{} has values in {}, but {} needs them in {} or tensor_content",
                             field, FieldName(stray), DTypeName(*dtype), FieldName(expected));
    }
    return DecodeList<T>(field, message, *shape, *size);
  });
}

absl::StatusOr<Shape> DecodeSizes(const google::protobuf::RepeatedField<int64_t>& sizes) {
  RETURN_IF_ERROR(CheckRank(sizes.size()));
  return Shape(sizes.begin(), sizes.end());
}

absl::StatusOr<DType> DecodeDType(std::string_view field, int number) {
  if (const std::optional<DType> dtype = DTypeFromNumber(number)) return *dtype;
  return InvalidArgument("{} is {}, but needs to be a supported DataType, such as DT_FLOAT", field,
                         number == v1::DT_INVALID ? "missing" : std::to_string(number));
}

absl::StatusOr<std::optional<DType>> DecodeOptionalDType(std::string_view field, int number) {
  if (number == v1::DT_INVALID) return std::optional<DType>();
  ASSIGN_OR_RETURN(const DType dtype, DecodeDType(field, number));
  return std::optional(dtype);
}

}  // namespace tensorops::wire
