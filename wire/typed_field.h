#pragma once

#include <complex>
#include <string_view>
#include <type_traits>

#include "tensorops/dtype.h"
#include "tensorops/v1/tensor.pb.h"

namespace tensorops::wire {

template <typename T>
constexpr bool kIs16BitFloat = std::is_same_v<T, Half> || std::is_same_v<T, Bfloat16>;

// Whether T's typed field holds varints. The others, strings aside, hold the elements' own bytes.
template <typename T>
constexpr bool kIsVarint = std::is_integral_v<T> || kIs16BitFloat<T>;

template <typename Values>
struct TypedField {
  int number;
  const Values& values;
};
template <typename Values>
TypedField(int, const Values&) -> TypedField<Values>;

// The field of `message` that lists elements of type T.
template <typename T>
auto TypedFieldOf(const v1::Tensor& message) {
  using v1::Tensor;
  if constexpr (std::is_same_v<T, float>) {
    return TypedField{Tensor::kFloatValFieldNumber, message.float_val()};
  } else if constexpr (std::is_same_v<T, double>) {
    return TypedField{Tensor::kDoubleValFieldNumber, message.double_val()};
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return TypedField{Tensor::kScomplexValFieldNumber, message.scomplex_val()};
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return TypedField{Tensor::kDcomplexValFieldNumber, message.dcomplex_val()};
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return TypedField{Tensor::kStringValFieldNumber, message.string_val()};
  } else if constexpr (std::is_same_v<T, bool>) {
    return TypedField{Tensor::kBoolValFieldNumber, message.bool_val()};
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return TypedField{Tensor::kInt64ValFieldNumber, message.int64_val()};
  } else if constexpr (std::is_same_v<T, uint32_t>) {
    return TypedField{Tensor::kUint32ValFieldNumber, message.uint32_val()};
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    return TypedField{Tensor::kUint64ValFieldNumber, message.uint64_val()};
  } else if constexpr (kIs16BitFloat<T>) {
    return TypedField{Tensor::kHalfValFieldNumber, message.half_val()};
  } else {
    return TypedField{Tensor::kIntValFieldNumber, message.int_val()};
  }
}

}  // namespace tensorops::wire
