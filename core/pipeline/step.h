#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "core/maps/map_ops.h"
#include "core/pipeline/value_spec.h"
#include "core/runtime/context.h"

// What a pipeline needs to know of an op.
namespace tensorops {

// One tensor, or the elements of a repeated field.
using Tensors = absl::InlinedVector<Tensor, 1>;

struct ResultField {
  std::string_view name;
  bool repeated = false;
};

// One run of one step.
struct StepRun {
  OpContext context;
  // One for each binding, in order.
  absl::InlinedVector<Tensors, 2> operands = {};
  // The map that the step names, if it names one.
  std::shared_ptr<Map> map = {};
  // One for each of the op's result fields, and empty to begin with.
  absl::InlinedVector<Tensors, 2> results = {};
  LookupCounts counts = {};
};

// What is known of a step before it runs.
struct StepTypes {
  // One for each binding, in order.
  std::span<const ValueSpec> operands;
  // Null if the map's spec is not known.
  const MapSpec* map = nullptr;
  // For EstimateWork only: the most that one of the map's values takes, and the most that the
  // strings of any operand take on average.
  double value_bytes = 0;
  double string_bytes = 0;
};

// An op with its constant fields filled in. Thread-safe.
class StepOp {
 public:
  virtual ~StepOp() = default;

  virtual std::span<const ResultField> results() const = 0;
  // Empty if it reads no map.
  virtual std::string_view map_name() const = 0;
  // If so, its map holds a model and is not read in a run, and its floats are not exact.
  virtual bool runs_model() const { return false; }
  // For a model: the number of its outputs, which are the elements of its one result.
  virtual size_t list_size() const { return 0; }
  // Whether the operand has a row for each item, and so is repeated if it is context.
  virtual bool takes_rows(size_t /*operand*/) const { return false; }
  // Whether each row of its results is a function of the same row of such operands, provided that
  // Check passes and the shapes agree with that for any number of rows.
  virtual bool maps_rows() const { return false; }

  // INVALID_ARGUMENT if no run could succeed.
  virtual absl::Status Check(const StepTypes& step) const = 0;
  // What is known of one result. INVALID_ARGUMENT if there will be no such result.
  virtual absl::StatusOr<ValueSpec> Infer(const StepTypes& step, size_t result,
                                          size_t element) const = 0;
  // The most that the strings of any of its constants take on average.
  virtual double constant_string_bytes() const = 0;
  // Beyond reading its operands once, and writing those results whose shapes Infer knows.
  virtual Work EstimateWork(const StepTypes& step) const = 0;
  virtual absl::Status Run(StepRun& run) const = 0;
};

}  // namespace tensorops
