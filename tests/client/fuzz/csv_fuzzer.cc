#include "tests/client/fuzz/read_all.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using tensorops::cli::kCsv;
  using tensorops::cli::ReadAll;
  ReadAll(data, size, {.format = &kCsv});
  ReadAll(data, size, {.format = &kCsv, .has_header = true, .decimal_comma = true});
  return 0;
}
