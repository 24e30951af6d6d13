#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tensorops {

// Numbers match tensorflow.DataType.
enum class DType : uint8_t {
  kFloat = 1,
  kDouble = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 5,
  kInt8 = 6,
  kString = 7,
  kComplex64 = 8,
  kInt64 = 9,
  kBool = 10,
  kBfloat16 = 14,
  kUint16 = 17,
  kComplex128 = 18,
  kHalf = 19,
  kUint32 = 22,
  kUint64 = 23,
};

// The two 16-bit float formats, as their bits.
struct Half {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

// The name on the wire, such as "DT_FLOAT".
std::string_view DTypeName(DType dtype);

// The dtype with this tensorflow.DataType number, if it is one of ours.
std::optional<DType> DTypeFromNumber(int number);

// The size of one element in memory. A string element is a std::string_view.
size_t ElementBytes(DType dtype);

// The dtype whose elements have the C++ type T.
template <typename T>
constexpr DType DTypeOf() = delete;

// clang-format off
template <> constexpr DType DTypeOf<float>() { return DType::kFloat; }
template <> constexpr DType DTypeOf<double>() { return DType::kDouble; }
template <> constexpr DType DTypeOf<Half>() { return DType::kHalf; }
template <> constexpr DType DTypeOf<Bfloat16>() { return DType::kBfloat16; }
template <> constexpr DType DTypeOf<int8_t>() { return DType::kInt8; }
template <> constexpr DType DTypeOf<int16_t>() { return DType::kInt16; }
template <> constexpr DType DTypeOf<int32_t>() { return DType::kInt32; }
template <> constexpr DType DTypeOf<int64_t>() { return DType::kInt64; }
template <> constexpr DType DTypeOf<uint8_t>() { return DType::kUint8; }
template <> constexpr DType DTypeOf<uint16_t>() { return DType::kUint16; }
template <> constexpr DType DTypeOf<uint32_t>() { return DType::kUint32; }
template <> constexpr DType DTypeOf<uint64_t>() { return DType::kUint64; }
template <> constexpr DType DTypeOf<bool>() { return DType::kBool; }
template <> constexpr DType DTypeOf<std::complex<float>>() { return DType::kComplex64; }
template <> constexpr DType DTypeOf<std::complex<double>>() { return DType::kComplex128; }
template <> constexpr DType DTypeOf<std::string_view>() { return DType::kString; }
// clang-format on

}  // namespace tensorops
