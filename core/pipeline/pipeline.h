#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/maps/store.h"
#include "core/pipeline/step.h"
#include "core/tensor/builder.h"

namespace tensorops {

// A graph of ops that is checked once and run many times. pipeline.proto gives its rules, and
// errors name the step and the field. Thread-safe once built.
class Pipeline {
 public:
  // Of steps, of inputs and of outputs, each.
  static constexpr size_t kMostParts = 1024;
  // Of all steps together.
  static constexpr size_t kMostBindings = 4096;

  struct Input {
    std::string name;
    TensorSpec spec;
  };

  struct Binding {
    // For errors.
    std::string field;
    std::string reference;
    // Whether it may refer to a repeated field as a whole.
    bool takes_list = false;
  };

  // Where a value comes from.
  struct Source {
    // Absent for an input.
    std::optional<size_t> step = {};
    // Of the input, or of the step's result.
    size_t index = 0;
    // Absent for a repeated field as a whole.
    std::optional<size_t> element = 0;
    std::optional<size_t> column = {};
  };

  struct Output {
    std::string name;
    std::optional<TensorSpec> spec;
    Source source;
  };

  // What map_names() stood for at one moment.
  using Maps = std::span<const std::shared_ptr<Map>>;

  // Inputs come first, then steps in order, then outputs. A failure leaves the pipeline unusable.
  absl::Status AddInput(Input input);
  absl::Status AddStep(const std::string& name, std::unique_ptr<const StepOp> op,
                       std::span<const Binding> bindings);
  absl::Status AddOutput(const std::string& name, const std::string& reference,
                         std::optional<TensorSpec> spec);

  // For a complete pipeline: what callers and errors call an input or an output from now on.
  void RenameInput(size_t index, std::string name) { inputs_[index].name = std::move(name); }
  void RenameOutput(size_t index, std::string name) { outputs_[index].name = std::move(name); }

  // Identifies the dense layers that the outputs are meant for. Empty for none.
  const std::string& head_digest() const { return head_digest_; }
  void set_head_digest(std::string digest) { head_digest_ = std::move(digest); }

  std::span<const Input> inputs() const { return inputs_; }
  std::span<const Output> outputs() const { return outputs_; }
  // Without repeats.
  std::span<const std::string> map_names() const { return map_names_; }

  // Resolves every map name at once. MAP_ABSENT names the first step that lacks its map.
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenMaps(const OpContext& context,
                                                             const MapStore& store) const;
  // Fails likewise if one of `maps` is null.
  absl::Status RequireMaps(Maps maps) const;

  // Each output as it is declared, or else as far as it can be inferred. INVALID_ARGUMENT if the
  // maps contradict a declaration.
  absl::StatusOr<std::vector<ValueSpec>> InferOutputs(Maps maps) const;

  // Takes and gives tensors in the order of inputs() and outputs(). Steps that do not depend on
  // each other run side by side, and all share the context's budget. `counts` has a place for each
  // map, and is added to even if the run fails. If the maps are remote, give `waiting_threads`:
  // steps then run there, and only their kernels on the context's threads. Some outputs may be made
  // in `memory`.
  absl::StatusOr<std::vector<Tensor>> Run(OpContext& context, std::span<const Tensor> inputs,
                                          Maps maps, std::span<LookupCounts> counts,
                                          ThreadPool* waiting_threads = nullptr,
                                          OutputMemory* memory = nullptr) const;

 private:
  class Execution;

  struct Operand {
    std::string field;
    Source source;
  };

  struct Step {
    std::string name;
    std::unique_ptr<const StepOp> op;
    std::vector<Operand> operands = {};
    // An index into map_names_.
    std::optional<size_t> map = {};
    size_t stage = 0;
    // How many operands and outputs refer to each result.
    std::vector<size_t> uses = {};
  };

  // What is known of each step's operands.
  using OperandSpecs = std::vector<std::vector<ValueSpec>>;

  absl::Status ClaimName(std::string_view field, const std::string& name, Source source);
  absl::StatusOr<Source> Resolve(std::string_view text, bool takes_list) const;
  // `maps` is empty if they are not known.
  StepTypes TypesOf(size_t step, const OperandSpecs& specs, Maps maps) const;
  absl::StatusOr<ValueSpec> Infer(const Source& source, const OperandSpecs& specs, Maps maps) const;
  absl::StatusOr<ValueSpec> Describe(const Output& output, const OperandSpecs& specs,
                                     Maps maps) const;
  absl::Status CheckNextStep(OperandSpecs& specs, Maps maps) const;

  std::vector<Input> inputs_;
  std::vector<Step> steps_;
  std::vector<Output> outputs_;
  std::vector<std::string> map_names_;
  std::string head_digest_;
  size_t bindings_ = 0;
  // The steps of one stage depend only on those of earlier stages.
  std::vector<std::vector<size_t>> stages_;
  std::map<std::string, Source, std::less<>> sources_by_name_;
  OperandSpecs specs_without_maps_;
};

// The failure of a step, as every part of a pipeline words it.
absl::Status InStep(std::string_view name, const absl::Status& status);

}  // namespace tensorops
