#pragma once

#include <string_view>

namespace tensorops::cpu {

// The instruction set that the kernels use on this machine, such as "AVX2".
std::string_view SimdTargetName();

}  // namespace tensorops::cpu
