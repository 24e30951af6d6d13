#include "tensorops/dtype.h"

#include <array>

#include "core/tensor/visit.h"

namespace tensorops {
namespace {

// Indexed by DType; the gaps are TensorFlow's quantized and handle types.
constexpr std::array<std::string_view, 24> kNames = {"",
                                                     "DT_FLOAT",
                                                     "DT_DOUBLE",
                                                     "DT_INT32",
                                                     "DT_UINT8",
                                                     "DT_INT16",
                                                     "DT_INT8",
                                                     "DT_STRING",
                                                     "DT_COMPLEX64",
                                                     "DT_INT64",
                                                     "DT_BOOL",
                                                     "",
                                                     "",
                                                     "",
                                                     "DT_BFLOAT16",
                                                     "",
                                                     "",
                                                     "DT_UINT16",
                                                     "DT_COMPLEX128",
                                                     "DT_HALF",
                                                     "",
                                                     "",
                                                     "DT_UINT32",
                                                     "DT_UINT64"};

}  // namespace

std::string_view DTypeName(DType dtype) { return kNames[static_cast<size_t>(dtype)]; }

std::optional<DType> DTypeFromNumber(int number) {
  const auto index = static_cast<size_t>(number);
  if (index >= kNames.size() || kNames[index].empty()) return std::nullopt;
  return static_cast<DType>(number);
}

size_t ElementBytes(DType dtype) {
  return VisitDType(dtype, [](auto element) { return sizeof element; });
}

}  // namespace tensorops
