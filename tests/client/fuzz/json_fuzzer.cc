#include "tests/client/fuzz/read_all.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tensorops::cli::ReadAll(data, size, {.format = &tensorops::cli::kJson});
  return 0;
}
