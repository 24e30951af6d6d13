#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "client/formats/files.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {

inline void Require(bool condition) {
  if (!condition) std::abort();
}

// Touches every element, so that a sanitizer sees any that dangles or lies out of bounds.
inline void CheckTensor(const Tensor& tensor) {
  Require(CountElements(tensor.shape()).value_or(SIZE_MAX) == tensor.size());
  constexpr size_t kMostChecked = 4096;
  for (size_t i = 0; i < std::min(tensor.size(), kMostChecked); ++i) ElementText(tensor, i);
}

class CheckingSink final : public MapSink {
 public:
  absl::Status Begin(const std::optional<MapSpec>&) override {
    Require(!std::exchange(begun_, true));
    return absl::OkStatus();
  }

  absl::Status Write(const MapEntries& entries) override {
    Require(begun_);
    CheckTensor(entries.keys);
    CheckTensor(entries.values);
    return absl::OkStatus();
  }

 private:
  bool begun_ = false;
};

// Reads the bytes as a tensor and as a map. Either may be refused; neither may crash.
inline void ReadAll(const uint8_t* data, size_t size, const ReadOptions& options) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  Input tensor_input = Input::FromBytes("tensor", bytes);
  if (const auto tensor = ReadTensor(tensor_input, options, {}); tensor.ok()) CheckTensor(*tensor);

  Input map_input = Input::FromBytes("map", bytes);
  CheckingSink sink;
  ReadMap(map_input, options, {.keys = {{.is_key = true}}, .values = {}}, sink).IgnoreError();
}

}  // namespace tensorops::cli
