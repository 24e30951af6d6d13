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

  // Inputs and outputs go by the names that callers use, which `external_names` can change. A
  // dimension of -1 takes any size.
  const ByName<TensorSpec>& inputs() const;
  // Whether the input is read from a table unless it is given.
  bool is_stored(std::string_view input) const;
  // Sorted.
  const std::vector<std::string>& output_names() const;

  // Returns text that Parse, and a server's pipeline directory, accept.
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

struct RunOptions {
  // Asks for PipelineResult::profile.
  bool profile = false;
  // For the server's log of slow calls. The second is W3C's header of that name.
  std::string request_id = {};
  std::string traceparent = {};
};

struct ProfileEntry {
  std::string name;
  double seconds = 0;
};

struct PipelineResult {
  ByName<Tensor> outputs;
  // For each map that was read, its id at the time.
  ByName<uint64_t> map_ids;
  // Identifies the head that the outputs are meant for. Empty if the pipeline names none.
  std::string head_digest = {};
  // If it was asked for: "wait", each step, and "encoding". Steps may run side by side.
  std::vector<ProfileEntry> profile = {};
};

struct VersionedResult : PipelineResult {
  // The version that ran.
  int64_t version = 0;
  // For each map that was read and has a position, that position at the time.
  ByName<uint64_t> positions = {};
};

struct VersionedPipeline : PipelineInfo {
  // The version that `pipeline` and `maps` describe.
  int64_t version = 0;
  // Ascending.
  std::vector<int64_t> versions = {};
  // Zero if there is none.
  int64_t active_version = 0;
  // The id that each map name in `pipeline` is bound to, or else the name that it follows.
  ByName<uint64_t> maps = {};
  ByName<std::string> followed = {};
};

// A pipeline must give these outputs for these inputs, byte for byte.
struct PipelineCheck {
  ByName<Tensor> inputs;
  ByName<Tensor> outputs;
  // But a float that comes from an ONNX model may differ by atol + rtol * |expected|.
  double rtol = 1e-4;
  double atol = 1e-5;
};

// What the checks of a publish read in place of a followed map.
struct CheckRows {
  MapSpec spec;
  RowEncoding encoding = RowEncoding::kNone;
  std::vector<TransferredEntries> entries = {};
};

struct PublishOptions {
  std::vector<PipelineCheck> checks = {};
  // The id of a map, staged or not, for a name in the pipeline. Any other name takes the map that
  // has it now.
  ByName<uint64_t> maps = {};
  // Zero for the next.
  int64_t version = 0;
  bool activate = true;
  // For names in `maps` that are to get maps of their own: the digest that the map in `maps` must
  // have. It is copied unless it is staged. The maps of all other names are shared.
  ByName<std::string> digests = {};
  // For a name in the pipeline: the name of a map that the version reads, whatever it stands for
  // at each call. The checks read that map, unless `check_rows` has the first name.
  ByName<std::string> follow = {};
  ByName<CheckRows> check_rows = {};
};

}  // namespace tensorops
