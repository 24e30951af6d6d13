#include "client/io/literal.h"
#include "tests/client/fuzz/read_all.h"

namespace tensorops::cli {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto literal = ParseInline({reinterpret_cast<const char*>(data), size});
  if (!literal.ok()) return 0;
  // The numbers that name no dtype leave it to be inferred.
  for (int number = 0; number <= static_cast<int>(DType::kUint64); ++number) {
    const auto tensor = ToTensor(*literal, {.dtype = DTypeFromNumber(number)});
    if (tensor.ok()) CheckTensor(*tensor);
  }
  return 0;
}

}  // namespace tensorops::cli
