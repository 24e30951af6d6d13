#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "core/base/bytes.h"
#include "core/tensor/builder.h"

// Strings as one run of bytes: each is its length in four bytes, then its text. Stored cells and
// the Open Inference Protocol both have this form.
namespace tensorops {

// The tensor's size in that form, or for other dtypes as it is.
inline size_t PackedBytes(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString) return tensor.bytes().size();
  return tensor.size() * sizeof(uint32_t) + TextBytes(tensor);
}

inline void AppendStrings(std::string& packed, std::span<const std::string_view> strings) {
  for (const std::string_view text : strings) {
    AppendRaw(packed, static_cast<uint32_t>(text.size()));
    packed.append(text);
  }
}

// Keeps the strings' lengths, and makes them view what lies end to end at `text`.
inline void PointAtText(const char* text, std::span<std::string_view> strings) {
  for (std::string_view& each : strings) {
    each = {text, each.size()};
    text += each.size();
  }
}

// Makes `strings` view `packed`. False unless that holds exactly as many.
inline bool ReadStrings(std::string_view packed, std::span<std::string_view> strings) {
  ByteReader reader(packed);
  for (std::string_view& text : strings) text = reader.Take(reader.Read<uint32_t>());
  return reader.ok() && reader.rest().empty();
}

}  // namespace tensorops
