#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/io/input.h"

// What a load test sends. docs/load-testing.md describes each field.
namespace tensorops::load {

struct MapPlan {
  std::string name;
  int64_t rows = 100'000;
  int64_t width = 64;
  bool existing = false;
};

enum class Op { kBucketize, kShuffle, kMergeDedup, kSplitDedup, kLookup, kInsert };

struct CallPlan {
  std::string name;
  Op op = Op::kBucketize;
  double weight = 1;
  int64_t size = 64;
  int64_t boundaries = 10;
  // An index into Scenario::maps.
  size_t map = 0;
  double zipf = 0;

  bool uses_map() const { return op == Op::kLookup || op == Op::kInsert; }
};

struct Scenario {
  std::string name;
  // Each is used by a call. None that is `existing` is written to.
  std::vector<MapPlan> maps = {};
  // At least one, with distinct names.
  std::vector<CallPlan> calls = {};
};

// INVALID_ARGUMENT names the key that is wrong.
absl::StatusOr<Scenario> ReadScenario(cli::Input& input);

// The built-in scenario of this name, or else the one in the file.
absl::StatusOr<Scenario> FindScenario(const std::string& name_or_path);

// "bucketize, shuffle, ...".
std::string BuiltInScenarioNames();

}  // namespace tensorops::load
