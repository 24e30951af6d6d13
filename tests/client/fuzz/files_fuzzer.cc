// Every reader of the command. The first byte picks one, and the rest is its file.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "client/formats/files.h"
#include "client/formats/safetensors_shards.h"
#include "client/formats/table_file.h"
#include "client/io/literal.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

// Touches every element, so that a sanitizer sees any that dangles or lies out of bounds.
void CheckTensor(const Tensor& tensor) {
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

void ReadAsTable(std::string_view bytes, const ReadOptions& options) {
  TableSelection selection = {.key = "id"};
  selection.choices["tags"].type.expected_shape = Shape{3};
  selection.choices["tags"].fill = "0";
  Input input = Input::FromBytes("table", bytes);
  ReadTable(input, options, selection, [](const NamedTensors& batch) {
    for (const auto& [name, rows] : batch) {
      CheckTensor(rows);
      Require(rows.rank() > 0 && rows.shape()[0] == batch[0].second.shape()[0]);
    }
    return absl::OkStatus();
  }).IgnoreError();
}

// Each may be refused; none may crash.
void ReadEveryWay(std::string_view bytes, const ReadOptions& options) {
  Input tensor_input = Input::FromBytes("tensor", bytes);
  if (const auto tensor = ReadTensor(tensor_input, options, {}); tensor.ok()) CheckTensor(*tensor);

  const MapSelection selection = {.keys = {{.is_key = true}}, .values = {}};
  Input map_input = Input::FromBytes("map", bytes);
  CheckingSink sink;
  ReadMap(map_input, options, selection, sink).IgnoreError();
  ReadAsTable(bytes, options);

  if (options.format != &kJson) return;
  Input index = Input::FromBytes("index", bytes);
  for (const auto& shard : ReadShardIndex(index).value_or(TensorsByShard())) {
    Require(shard.first.find('/') == std::string::npos);
  }
}

void ReadInline(std::string_view text) {
  const auto literal = ParseInline(text);
  if (!literal.ok()) return;
  // The numbers that name no dtype leave it to be inferred.
  for (int number = 0; number <= static_cast<int>(DType::kUint64); ++number) {
    const auto tensor = ToTensor(*literal, {.dtype = DTypeFromNumber(number)});
    if (tensor.ok()) CheckTensor(*tensor);
  }
}

}  // namespace

// The low half of the first byte is an index into kFormats, where 0 stands for an inline value and
// one past the end leaves the format to be recognised. The high half sets options.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static_assert(kFormats.size() < 16);
  if (size == 0) return 0;
  const size_t index = data[0] & 0x0f;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (index == 0) {
    ReadInline(bytes);
    return 0;
  }
  ReadOptions options = {.format = index < kFormats.size() ? kFormats[index] : nullptr,
                         .decimal_comma = (data[0] & 0x10) != 0};
  if ((data[0] & 0x20) != 0) options.has_header = true;
  options.keeps_spaces = (data[0] & 0x40) == 0;
  if ((data[0] & 0x80) != 0) options.is_verbatim = true;
  ReadEveryWay(bytes, options);
  return 0;
}

}  // namespace tensorops::cli
