#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/io/file.h"
#include "client/io/literal.h"
#include "tensorops/pipeline.h"

// What a load test sends. docs/cli.md describes each field.
namespace tensorops::load {

// The limit for one tensor of a request or a reply.
constexpr int64_t kMaxElements = 1 << 24;

struct MapPlan {
  std::string name;
  int64_t rows = 100'000;
  int64_t width = 64;
  bool existing = false;
  RowEncoding encoding = RowEncoding::kNone;
};

// An input of a server's pipeline. At most one of the first four is set.
struct InputPlan {
  // `value` and `file` are parsed once the input's dtype is known.
  std::optional<cli::Literal> value = {};
  std::optional<cli::Literal> range = {};
  std::string file = {};
  std::string map = {};
  int64_t rows = MapPlan().rows;
  int64_t size = 0;
  int64_t bag_size = 0;
  double zipf = 0;
};

enum class Op {
  kBucketize,
  kShuffle,
  kMergeDedup,
  kSplitDedup,
  kHash,
  kCross,
  kNormalize,
  kRescale,
  kEncode,
  kConcat,
  kCast,
  kLookup,
  kInsert,
  kDlrm,
  kPipeline
};

struct CallPlan {
  std::string name;
  Op op = Op::kBucketize;
  double weight = 1;
  int64_t size = 64;
  int64_t boundaries = 10;
  int64_t num_tokens = 32;
  // Indices into Scenario::maps.
  std::vector<size_t> maps = {};
  double zipf = 0;
  // With a combiner, `size` counts bags.
  std::optional<Combiner> combiner = {};
  int64_t bag_size = 8;
  bool weighted = false;
  Arithmetic arithmetic = Arithmetic::kDefault;
  int64_t columns = 13;
  std::string pipeline = {};
  // Zero means the active version.
  int64_t version = 0;
  // Whether the pipeline's answers may change under the same version and maps.
  std::optional<bool> changes = {};
  ByName<InputPlan> inputs = {};

  InputPlan DefaultInput() const { return {.size = size, .bag_size = bag_size, .zipf = zipf}; }
};

struct Scenario {
  std::string name;
  // Every map is used by some call. No call writes to an `existing` map.
  std::vector<MapPlan> maps = {};
  // At least one, with distinct names.
  std::vector<CallPlan> calls = {};
};

// INVALID_ARGUMENT names the key that is wrong.
absl::StatusOr<Scenario> ReadScenario(cli::Input& input);

// The built-in scenario of this name, or else the one in the file.
absl::StatusOr<Scenario> FindScenario(const std::string& name_or_path);

// Calls only this pipeline of the server's, with generated inputs.
Scenario PipelineScenario(const std::string& pipeline);

// "bucketize, shuffle, ...".
std::string BuiltInScenarioNames();

}  // namespace tensorops::load
