#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/maps/map.h"
#include "core/pipeline/cached_rows.h"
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
    bool is_context = false;
    // The step that gives it if the caller does not. AddStoredStep sets this.
    std::optional<size_t> stored_step = {};
  };

  struct Binding {
    // For errors.
    std::string field;
    std::string reference;
    // Whether the reference may be to a repeated field as a whole.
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

  // In the pipeline's order. Only a stored one may be absent.
  using Inputs = std::span<const std::optional<Tensor>>;

  // Inputs come first, then steps in order, then outputs. A failure leaves the pipeline unusable.
  absl::Status AddInput(Input input);
  // Has `op` give an input from the input `key`, unless the caller does. These come before
  // the other steps, each after that of its key.
  absl::Status AddStoredStep(size_t input, std::unique_ptr<const StepOp> op,
                             const std::string& key);
  absl::Status AddStep(const std::string& name, std::unique_ptr<const StepOp> op,
                       std::span<const Binding> bindings);
  absl::Status AddOutput(const std::string& name, const std::string& reference,
                         std::optional<TensorSpec> spec);

  // For a complete pipeline: what callers and errors call an input or an output from now on.
  void RenameInput(size_t index, std::string name);
  void RenameOutput(size_t index, std::string name) { outputs_[index].name = std::move(name); }

  // Identifies the dense layers that the outputs are meant for. Empty for none.
  const std::string& head_digest() const { return head_digest_; }
  void set_head_digest(std::string digest) { head_digest_ = std::move(digest); }

  std::span<const Input> inputs() const { return inputs_; }
  std::span<const Output> outputs() const { return outputs_; }
  // Without repeats.
  std::span<const std::string> map_names() const { return map_names_; }

  // For an index into map_names().
  bool IsModel(size_t map) const;
  bool has_model_before_lookups() const;

  // By the name that callers use.
  std::optional<size_t> FindInput(std::string_view name) const;

  // MAP_ABSENT, naming the first step that lacks its map, if one of `maps` is null.
  absl::Status RequireMaps(Maps maps) const;

  // Each output as it is declared, or else as far as it can be inferred. INVALID_ARGUMENT if the
  // maps contradict a declaration.
  absl::StatusOr<std::vector<ValueSpec>> InferOutputs(Maps maps) const;

  // What a run would take, for inputs of these dtypes and shapes whose strings average at most
  // `string_bytes`. A stored input that is not given has no shape. It stops counting once past
  // `limit`, and takes a small part of that time.
  Work EstimateWork(std::span<const ValueSpec> inputs, double string_bytes, Maps maps,
                    double limit) const;

 private:
  friend class PipelineRun;

  // What a value derives from. A step has the greatest of its operands'.
  enum class Scope { kConstants, kContext, kItems };

  struct Operand {
    std::string field;
    Source source;
    Scope scope = Scope::kItems;
  };

  // A model of which each row is a function of one item's stored inputs and keys.
  struct ItemModel {
    // All that it depends on, in order, and then itself.
    std::vector<size_t> steps;
    // The inputs that the caller gives for those.
    std::vector<size_t> keys;
    // The inputs that those read, other than to find a stored one.
    std::vector<size_t> sources;
    RowFunction function;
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
    // Whether it is a lookup, or one depends on it.
    bool leads_to_lookup = false;
    Scope scope = Scope::kConstants;
    // The input that it gives, for a stored step.
    std::optional<size_t> input = {};
    // Whether it derives only from the items' stored inputs and keys, by ops that take rows.
    bool is_of_items_alone = false;
    std::unique_ptr<ItemModel> item_model = {};

    // Whether the operand's row is repeated for each item.
    bool Repeats(size_t operand) const {
      return scope == Scope::kItems && operands[operand].scope == Scope::kContext &&
             op->takes_rows(operand);
    }
    bool is_lookup() const { return map && !op->runs_model(); }
  };

  // What is known of each step's operands.
  using OperandSpecs = std::vector<std::vector<ValueSpec>>;

  Scope ScopeOf(const Source& source) const;
  // Whether the output's row is repeated for each item.
  bool Repeats(const Output& output) const {
    return has_items_ && ScopeOf(output.source) == Scope::kContext;
  }
  // The failure of a step, which for a stored one names its input.
  absl::Status Within(const Step& step, const absl::Status& status) const;
  absl::Status AppendStep(Step step, std::span<const Binding> bindings);
  void MarkLeadsToLookup(size_t step);
  absl::Status ClaimName(std::string_view field, const std::string& name, Source source);
  absl::StatusOr<Source> Resolve(std::string_view text, bool takes_list) const;
  // `maps` is empty if they are not known.
  StepTypes TypesOf(size_t step, const OperandSpecs& specs, Maps maps) const;
  // `inputs`, if given, stand for the declarations.
  absl::StatusOr<ValueSpec> Infer(const Source& source, const OperandSpecs& specs, Maps maps,
                                  std::span<const ValueSpec> inputs = {}) const;
  absl::StatusOr<ValueSpec> Describe(const Output& output, const OperandSpecs& specs,
                                     Maps maps) const;
  absl::Status CheckNextStep(OperandSpecs& specs, Maps maps) const;

  bool IsOfItemsAlone(const Step& step) const;
  std::unique_ptr<ItemModel> NewItemModel(size_t step) const;
  bool KeepsRowsApart(const ItemModel& model, Inputs inputs, Maps maps) const;
  // Null if this run of it is not to be cached.
  std::shared_ptr<const RowFunction::Version> VersionOf(ItemModel& model, Inputs inputs,
                                                        Maps maps) const;

  std::vector<Input> inputs_;
  // Of inputs_, by name.
  std::multimap<std::string, size_t, std::less<>> input_indexes_;
  std::vector<Step> steps_;
  std::vector<Output> outputs_;
  std::vector<std::string> map_names_;
  std::string head_digest_;
  size_t bindings_ = 0;
  // Whether any input is not context.
  bool has_items_ = false;
  double constant_string_bytes_ = 0;
  // The steps of one stage depend only on those of earlier stages.
  std::vector<std::vector<size_t>> stages_;
  std::map<std::string, Source, std::less<>> sources_by_name_;
  OperandSpecs specs_without_maps_;
};

// The failure of a step, as every part of a pipeline words it.
absl::Status InStep(std::string_view name, const absl::Status& status);

}  // namespace tensorops
