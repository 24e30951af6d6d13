#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace tensorops {

// A way to keep a vector of floats in fewer bytes. Stores, journals and Redis see only those bytes,
// so an encoding is a file that defines one of these, and its line in row_encoding.cc.
struct RowEncoding {
  // As stored in a map's record.
  std::string_view name;
  // The first stored version that has it. See map_record.h.
  int stored_version;
  size_t (*row_bytes)(size_t floats);
  // `row` may be unaligned. Any bytes must decode to something.
  void (*encode)(std::span<const float> floats, char* row);
  void (*decode)(const char* row, std::span<float> floats);
};

// All that this server knows. Only a test may change the list, and only while no store is open.
std::vector<const RowEncoding*>& RowEncodings();

}  // namespace tensorops
