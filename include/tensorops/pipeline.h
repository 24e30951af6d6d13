#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorops/map_types.h"
#include "tensorops/tensor.h"

// What the pipeline calls take and return. pipeline.proto documents each field.
namespace tensorops {

template <typename T>
using ByName = std::map<std::string, T, std::less<>>;

namespace client_internal {
class PipelineDefinition;
}

// A Pipeline message. It is immutable, cheap to copy and safe to read from any thread.
class PipelineSpec {
 public:
  // Protobuf's JSON mapping and its text format.
  enum class Format { kJson, kText };

  // INVALID_ARGUMENT unless `text` is a Pipeline whose inputs have dtypes. Its steps are checked by
  // the server that runs it.
  static absl::StatusOr<PipelineSpec> Parse(std::string_view text, Format format);

  // A dimension of -1 takes any size.
  const ByName<TensorSpec>& inputs() const;
  // Sorted.
  const std::vector<std::string>& output_names() const;

  // What Parse, and a server's pipeline directory, take.
  absl::StatusOr<std::string> ToText(Format format) const;

 private:
  friend class client_internal::PipelineDefinition;
  explicit PipelineSpec(std::shared_ptr<const client_internal::PipelineDefinition> definition)
      : definition_(std::move(definition)) {}

  std::shared_ptr<const client_internal::PipelineDefinition> definition_;
};

struct PipelineInfo {
  std::string name;
  PipelineSpec pipeline;
};

struct PipelineResult {
  ByName<Tensor> outputs;
  // The id that answered for each map that was read.
  ByName<uint64_t> map_ids;
};

}  // namespace tensorops
