#include "core/pipeline/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/pipeline/reference.h"

namespace tensorops {
namespace {

absl::Status CheckCount(std::string_view parts, size_t count) {
  if (count < Pipeline::kMostParts) return absl::OkStatus();
  return Error(Reason::kTooLarge, "a pipeline has at most {} {}", Pipeline::kMostParts, parts);
}

void AllowAnyRows(ValueSpec& value) {
  if (value.shape && !value.shape->empty()) value.shape->front() = -1;
}

std::string FieldList(std::span<const ResultField> fields) {
  std::string list;
  for (const ResultField& field : fields) list.append(list.empty() ? "" : ", ").append(field.name);
  return list;
}

}  // namespace

absl::Status InStep(std::string_view name, const absl::Status& status) {
  return status.ok() ? status : WithContext(fmt::format("step {}", Quoted(name)), status);
}

absl::Status Pipeline::ClaimName(std::string_view field, const std::string& name, Source source) {
  RETURN_IF_ERROR(CheckPipelineName(field, name));
  if (sources_by_name_.emplace(name, source).second) return absl::OkStatus();
  return InvalidArgument("{} is {}, which already names an input or a step", field, Quoted(name));
}

absl::Status Pipeline::AddInput(Input input) {
  RETURN_IF_ERROR(CheckCount("inputs", inputs_.size()));
  RETURN_IF_ERROR(ClaimName("an input's name", input.name, {.index = inputs_.size()}));
  RETURN_IF_ERROR(CheckDeclaration("input " + Quoted(input.name), input.spec));
  input_indexes_.emplace(input.name, inputs_.size());
  has_items_ |= !input.is_context;
  inputs_.push_back(std::move(input));
  return absl::OkStatus();
}

void Pipeline::RenameInput(size_t index, std::string name) {
  // Another input may have just taken this one's old name.
  auto entry = input_indexes_.lower_bound(inputs_[index].name);
  while (entry->second != index) ++entry;
  input_indexes_.erase(entry);
  input_indexes_.emplace(name, index);
  inputs_[index].name = std::move(name);
}

std::optional<size_t> Pipeline::FindInput(std::string_view name) const {
  const auto entry = input_indexes_.find(name);
  return entry == input_indexes_.end() ? std::nullopt : std::optional(entry->second);
}

bool Pipeline::IsModel(size_t map) const {
  return std::ranges::any_of(
      steps_, [&](const Step& step) { return step.map == map && step.op->runs_model(); });
}

bool Pipeline::has_model_before_lookups() const {
  return std::ranges::any_of(
      steps_, [](const Step& step) { return step.leads_to_lookup && step.op->runs_model(); });
}

Pipeline::Scope Pipeline::ScopeOf(const Source& source) const {
  if (source.step) return steps_[*source.step].scope;
  return inputs_[source.index].is_context ? Scope::kContext : Scope::kItems;
}

absl::Status Pipeline::Within(const Step& step, const absl::Status& status) const {
  if (!step.input || status.ok()) return InStep(step.name, status);
  return WithContext("stored input " + Quoted(inputs_[*step.input].name), status);
}

void Pipeline::MarkLeadsToLookup(size_t step) {
  if (std::exchange(steps_[step].leads_to_lookup, true)) return;
  for (const Operand& operand : steps_[step].operands) {
    if (operand.source.step) MarkLeadsToLookup(*operand.source.step);
  }
}

absl::StatusOr<Pipeline::Source> Pipeline::Resolve(std::string_view text, bool takes_list) const {
  ASSIGN_OR_RETURN(const Reference reference, Reference::Parse(text));
  const auto named = sources_by_name_.find(reference.source);
  if (named == sources_by_name_.end()) {
    return InvalidArgument("{} is neither an input nor an earlier step", Quoted(reference.source));
  }
  Source source = named->second;
  source.column = reference.column;
  if (!source.step) {
    if (!reference.field.empty()) {
      return InvalidArgument("{} is an input, which has no fields", Quoted(reference.source));
    }
    const std::optional<size_t> stored = inputs_[source.index].stored_step;
    return stored ? Source{.step = stored, .column = source.column} : source;
  }

  const std::span<const ResultField> fields = steps_[*source.step].op->results();
  const auto field = std::find_if(fields.begin(), fields.end(), [&](const ResultField& candidate) {
    return candidate.name == reference.field;
  });
  if (field == fields.end()) {
    return InvalidArgument("{} must name a tensor of the step's response: {}", Quoted(text),
                           FieldList(fields));
  }
  source.index = static_cast<size_t>(field - fields.begin());
  if (!field->repeated) {
    if (!reference.element) return source;
    return InvalidArgument("{} picks an element, but {} is one tensor", Quoted(text), field->name);
  }
  source.element = reference.element;
  if (source.element || (takes_list && !source.column)) return source;
  return InvalidArgument("{} is a list, but one tensor is needed, such as {}.{}.0", Quoted(text),
                         reference.source, reference.field);
}

absl::Status Pipeline::AddStoredStep(size_t input, std::unique_ptr<const StepOp> op,
                                     const std::string& key) {
  Step step{.name = inputs_[input].name, .op = std::move(op), .input = input};
  const std::optional<size_t> key_index = FindInput(key);
  if (!key_index) return Within(step, InvalidArgument("its key, {}, is not an input", Quoted(key)));
  if (inputs_[*key_index].is_context != inputs_[input].is_context) {
    return Within(
        step, InvalidArgument("it and its key, {}, must both be context, or neither", Quoted(key)));
  }
  const Binding keys{"key", key};
  RETURN_IF_ERROR(AppendStep(std::move(step), {&keys, 1}));
  inputs_[input].stored_step = steps_.size() - 1;
  return absl::OkStatus();
}

absl::Status Pipeline::AddStep(const std::string& name, std::unique_ptr<const StepOp> op,
                               std::span<const Binding> bindings) {
  return AppendStep({name, std::move(op)}, bindings);
}

absl::Status Pipeline::AppendStep(Step step, std::span<const Binding> bindings) {
  RETURN_IF_ERROR(CheckCount("steps", steps_.size()));
  bindings_ += bindings.size();
  if (bindings_ > kMostBindings) {
    return Error(Reason::kTooLarge, "a pipeline's steps bind at most {} fields", kMostBindings);
  }
  step.uses.resize(step.op->results().size());
  for (const Binding& binding : bindings) {
    const absl::StatusOr<Source> source = Resolve(binding.reference, binding.takes_list);
    RETURN_IF_ERROR(Within(step, WithContext(binding.field, source.status())));
    if (source->step) {
      step.stage = std::max(step.stage, steps_[*source->step].stage + 1);
      ++steps_[*source->step].uses[source->index];
    }
    step.operands.push_back({binding.field, *source, ScopeOf(*source)});
    step.scope = std::max(step.scope, step.operands.back().scope);
  }
  if (!step.input) RETURN_IF_ERROR(ClaimName("a step's name", step.name, {.step = steps_.size()}));

  if (const std::string_view map_name = step.op->map_name(); !map_name.empty()) {
    const auto known = std::find(map_names_.begin(), map_names_.end(), map_name);
    step.map = static_cast<size_t>(known - map_names_.begin());
    if (known == map_names_.end()) map_names_.emplace_back(map_name);
  }
  if (step.stage == stages_.size()) stages_.emplace_back();
  stages_[step.stage].push_back(steps_.size());
  constant_string_bytes_ = std::max(constant_string_bytes_, step.op->constant_string_bytes());
  step.is_of_items_alone = IsOfItemsAlone(step);
  const bool is_item_model = step.is_of_items_alone && step.op->runs_model();
  steps_.push_back(std::move(step));
  if (is_item_model) steps_.back().item_model = NewItemModel(steps_.size() - 1);
  if (steps_.back().is_lookup()) MarkLeadsToLookup(steps_.size() - 1);
  return CheckNextStep(specs_without_maps_, {});
}

absl::Status Pipeline::AddOutput(const std::string& name, const std::string& reference,
                                 std::optional<TensorSpec> spec) {
  RETURN_IF_ERROR(CheckCount("outputs", outputs_.size()));
  RETURN_IF_ERROR(CheckPipelineName("an output's name", name));
  if (spec) RETURN_IF_ERROR(CheckDeclaration("output " + Quoted(name), *spec));
  const absl::StatusOr<Source> source = Resolve(reference, /*takes_list=*/false);
  RETURN_IF_ERROR(WithContext("output " + Quoted(name), source.status()));
  if (source->step) ++steps_[*source->step].uses[source->index];
  outputs_.push_back({name, std::move(spec), *source});
  return Describe(outputs_.back(), specs_without_maps_, {}).status();
}

StepTypes Pipeline::TypesOf(size_t step, const OperandSpecs& specs, Maps maps) const {
  const std::optional<size_t> map = steps_[step].map;
  const bool typed = map && !maps.empty() && maps[*map]->spec();
  return {specs[step], typed ? &*maps[*map]->spec() : nullptr};
}

absl::StatusOr<ValueSpec> Pipeline::Infer(const Source& source, const OperandSpecs& specs,
                                          Maps maps, std::span<const ValueSpec> inputs) const {
  ValueSpec spec;
  if (!source.step) {
    spec = inputs.empty() ? ValueSpec::Of(inputs_[source.index].spec) : inputs[source.index];
  } else if (source.element) {
    ASSIGN_OR_RETURN(spec, steps_[*source.step].op->Infer(TypesOf(*source.step, specs, maps),
                                                          source.index, *source.element));
  }
  if (source.column && spec.shape) {
    RETURN_IF_ERROR(CheckColumn(*spec.shape, *source.column));
    spec.shape->pop_back();
  }
  return spec;
}

// Checks the first step that `specs` lacks, and adds it.
absl::Status Pipeline::CheckNextStep(OperandSpecs& specs, Maps maps) const {
  const size_t index = specs.size();
  const Step& step = steps_[index];
  specs.emplace_back();
  for (const Operand& operand : step.operands) {
    absl::StatusOr<ValueSpec> spec = Infer(operand.source, specs, maps);
    RETURN_IF_ERROR(Within(step, WithContext(operand.field, spec.status())));
    const bool repeats = step.Repeats(specs.back().size());
    if (repeats) AllowAnyRows(*spec);
    spec->is_shared = operand.scope == Scope::kContext && !repeats;
    specs.back().push_back(*std::move(spec));
  }
  return Within(step, step.op->Check(TypesOf(index, specs, maps)));
}

absl::StatusOr<std::vector<ValueSpec>> Pipeline::InferOutputs(Maps maps) const {
  OperandSpecs specs;
  while (specs.size() < steps_.size()) RETURN_IF_ERROR(CheckNextStep(specs, maps));
  std::vector<ValueSpec> outputs;
  for (const Output& output : outputs_) {
    ASSIGN_OR_RETURN(outputs.emplace_back(), Describe(output, specs, maps));
  }
  return outputs;
}

absl::StatusOr<ValueSpec> Pipeline::Describe(const Output& output, const OperandSpecs& specs,
                                             Maps maps) const {
  absl::StatusOr<ValueSpec> inferred = Infer(output.source, specs, maps);
  if (inferred.ok() && Repeats(output)) AllowAnyRows(*inferred);
  const absl::Status fits =
      inferred.ok() && output.spec ? CheckFits(*inferred, *output.spec) : inferred.status();
  RETURN_IF_ERROR(WithContext("output " + Quoted(output.name), fits));
  return output.spec ? ValueSpec::Of(*output.spec) : *std::move(inferred);
}

absl::Status Pipeline::RequireMaps(Maps maps) const {
  for (const Step& step : steps_) {
    if (step.map && maps[*step.map] == nullptr) {
      return Within(step, MapAbsent(map_names_[*step.map]));
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops
