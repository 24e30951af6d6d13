#include "core/cpu/target.h"

#include <hwy/targets.h>

namespace tensorops::cpu {

// A better target has a lower bit, so it comes first.
std::string_view SimdTargetName() {
  return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front());
}

}  // namespace tensorops::cpu
