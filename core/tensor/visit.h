#pragma once

#include <cstdlib>
#include <type_traits>

#include "tensorops/dtype.h"

namespace tensorops {

template <typename T>
constexpr bool kIsInteger = std::is_integral_v<T> && !std::is_same_v<T, bool>;

// Calls `visitor(T{})`, where T is the element type of `dtype`.
template <typename Visitor>
decltype(auto) VisitDType(DType dtype, Visitor&& visitor) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat: return visitor(float{});
    case DType::kDouble: return visitor(double{});
    case DType::kHalf: return visitor(Half{});
    case DType::kBfloat16: return visitor(Bfloat16{});
    case DType::kInt8: return visitor(int8_t{});
    case DType::kInt16: return visitor(int16_t{});
    case DType::kInt32: return visitor(int32_t{});
    case DType::kInt64: return visitor(int64_t{});
    case DType::kUint8: return visitor(uint8_t{});
    case DType::kUint16: return visitor(uint16_t{});
    case DType::kUint32: return visitor(uint32_t{});
    case DType::kUint64: return visitor(uint64_t{});
    case DType::kBool: return visitor(bool{});
    case DType::kComplex64: return visitor(std::complex<float>{});
    case DType::kComplex128: return visitor(std::complex<double>{});
    case DType::kString: return visitor(std::string_view{});
  }
  // clang-format on
  std::abort();
}

inline bool IsInteger(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return kIsInteger<T>; });
}

}  // namespace tensorops
