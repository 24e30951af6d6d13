#include "core/pipeline/pipeline_run.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/live_rows.h"
#include "core/pipeline/reference.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

absl::StatusOr<Tensor> RepeatRow(const Tensor& row, int64_t count, Budget& budget) {
  if (row.rank() == 0 || row.shape()[0] != 1) {
    return InvalidArgument("it is context, and so needs a first axis of 1, but is {}",
                           TypeText(row));
  }
  Shape shape = row.shape();
  shape[0] = count;
  ASSIGN_OR_RETURN(TensorBuilder rows,
                   TensorBuilder::Create("context", row.dtype(), shape, budget));
  for (size_t done = 0; done < rows.size(); done += row.size()) {
    std::ranges::copy(row.bytes(), rows.data() + done * ElementBytes(row.dtype()));
  }
  if (row.dtype() != DType::kString) return std::move(rows).Finish();
  return std::move(rows).Finish(std::make_shared<Tensor>(row));
}

}  // namespace

absl::Status PipelineRun::Start() {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Pipeline::Input& declared = pipeline_.inputs_[i];
    if (!inputs_[i] && declared.stored_step) continue;
    if (!inputs_[i]) return InvalidArgument("input {} is missing", Quoted(declared.name));
    const absl::Status fits = CheckFits(ValueSpec::Of(*inputs_[i]), declared.spec);
    if (fits.ok()) continue;
    return WithContext((declared.is_context ? "context input " : "input ") + Quoted(declared.name),
                       fits);
  }
  return PrepareSteps();
}

absl::Status PipelineRun::PrepareSteps() {
  const size_t steps = pipeline_.steps_.size();
  RETURN_IF_ERROR(context_.budget().Charge(
      "steps",
      steps * (sizeof(StepRun) + 2 * sizeof(Tensors)) + pipeline_.bindings_ * sizeof(Tensors)));
  steps_.resize(steps);
  for (StepRun& step : steps_) {
    step.context = context_;
    step.context.budget() = context_.budget().Share(budget_mutex_);
  }
  if (memory_ != nullptr) OfferOutputMemory();
  return absl::OkStatus();
}

// Only for results that nothing else reads, since the caller may change that memory at any time.
void PipelineRun::OfferOutputMemory() {
  output_buffers_.reserve(pipeline_.outputs_.size());
  for (const Pipeline::Output& output : pipeline_.outputs_) {
    const OutputBuffer& buffer =
        output_buffers_.emplace_back(OutputBuffer{*memory_, output_buffers_.size()});
    const Pipeline::Source& source = output.source;
    if (!source.step || source.column || pipeline_.Repeats(output)) continue;
    const Pipeline::Step& step = pipeline_.steps_[*source.step];
    const ResultField& field = step.op->results()[source.index];
    if (step.uses[source.index] == 1 && !field.repeated) {
      steps_[*source.step].context.OfferBuffer(field.name, &buffer);
    }
  }
}

absl::Status PipelineRun::RunLookups(Pipeline::Maps maps, ThreadPool* waiting_threads) {
  for (StepRun& step : steps_) {
    step.operands.clear();
    step.results.clear();
    step.counts = {};
  }
  cached_steps_.clear();
  RETURN_IF_ERROR(pipeline_.RequireMaps(maps));
  // All steps evaluate expiry at one instant.
  std::optional<absl::Time> now;
  for (size_t step = 0; step < steps_.size(); ++step) {
    const std::optional<size_t> map = pipeline_.steps_[step].map;
    if (!map) continue;
    steps_[step].map = maps[*map];
    if (!Expires(*maps[*map])) continue;
    if (!now) now = absl::Now();
    steps_[step].map = LiveRows(*maps[*map], *now);
  }
  if (cache_ != nullptr) ChooseCachedSteps(maps);
  RETURN_IF_ERROR(RunStages(/*leading_to_lookups=*/true,
                            waiting_threads != nullptr ? OpContext(waiting_threads) : context_));
  for (auto& entry : cached_steps_) {
    const auto find = [&] { return FindRows(entry.first, entry.second, maps, waiting_threads); };
    RETURN_IF_ERROR(Timed(entry.first, find));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> PipelineRun::Finish() {
  RETURN_IF_ERROR(RunStages(/*leading_to_lookups=*/false, context_));
  std::vector<Tensor> results;
  results.reserve(pipeline_.outputs_.size());
  for (const Pipeline::Output& output : pipeline_.outputs_) {
    absl::StatusOr<Tensor> result = FetchOutput(output);
    if (!result.ok()) return WithContext("output " + Quoted(output.name), result.status());
    results.push_back(*std::move(result));
  }
  return results;
}

std::vector<LookupCounts> PipelineRun::counts() const {
  std::vector<LookupCounts> counts(pipeline_.map_names_.size());
  for (size_t step = 0; step < steps_.size(); ++step) {
    if (const std::optional<size_t> map = pipeline_.steps_[step].map) {
      counts[*map] += steps_[step].counts;
    }
  }
  for (const auto& [index, step] : cached_steps_) {
    if (step.run == nullptr) continue;
    for (size_t map = 0; const LookupCounts& more : step.run->counts()) counts[map++] += more;
  }
  return counts;
}

std::vector<bool> PipelineRun::FindInexactOutputs() const {
  std::vector<bool> steps;
  const auto is_inexact = [&](const auto& user) {
    const Pipeline::Source& source = user.source;
    if (!source.step || !steps[*source.step]) return false;
    std::span<const Tensor> values = steps_[*source.step].results[source.index];
    if (source.element) values = values.subspan(*source.element, 1);
    return std::ranges::any_of(values, IsFloat, &Tensor::dtype);
  };
  for (const Pipeline::Step& step : pipeline_.steps_) {
    steps.push_back(step.op->runs_model() || std::ranges::any_of(step.operands, is_inexact));
  }
  std::vector<bool> outputs;
  outputs.reserve(pipeline_.outputs_.size());
  for (const Pipeline::Output& output : pipeline_.outputs_) outputs.push_back(is_inexact(output));
  return outputs;
}

absl::Status PipelineRun::RunStages(bool leading_to_lookups, const OpContext& step_threads) {
  absl::InlinedVector<std::pair<size_t, absl::Status>, 32> due;
  for (const std::vector<size_t>& stage : pipeline_.stages_) {
    due.clear();
    for (const size_t step : stage) {
      if (pipeline_.steps_[step].leads_to_lookup != leading_to_lookups) continue;
      if (!is_skipped_.empty() && is_skipped_[step]) continue;
      due.emplace_back(step, absl::OkStatus());
    }
    RETURN_IF_ERROR(step_threads.ForRanges(due.size(), 1, [&](size_t i, size_t) {
      const size_t step = due[i].first;
      due[i].second = Timed(step, [&] {
        const auto cached = cached_steps_.find(step);
        if (cached != cached_steps_.end()) return CompleteRows(step, cached->second);
        return pipeline_.Within(pipeline_.steps_[step], RunStep(step));
      });
    }));
    // In the steps' order and not by time, so that the same call always gives the same error.
    for (const auto& [step, status] : due) RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

std::vector<std::pair<std::string_view, double>> PipelineRun::step_seconds() const {
  std::vector<std::pair<std::string_view, double>> seconds;
  seconds.reserve(step_seconds_.size());
  for (size_t i = 0; i < step_seconds_.size(); ++i) {
    const Pipeline::Step& step = pipeline_.steps_[i];
    seconds.emplace_back(step.input ? pipeline_.inputs_[*step.input].name : step.name,
                         step_seconds_[i]);
  }
  return seconds;
}

absl::Status PipelineRun::Timed(size_t step, absl::FunctionRef<absl::Status()> work) {
  if (step_seconds_.empty()) return work();
  const auto start = std::chrono::steady_clock::now();
  absl::Status status = work();
  step_seconds_[step] +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return status;
}

absl::Status PipelineRun::RunStep(size_t index) {
  RETURN_IF_ERROR(context_.CheckWanted());
  const Pipeline::Step& step = pipeline_.steps_[index];
  StepRun& run = steps_[index];
  run.results.resize(step.op->results().size());
  if (step.input && inputs_[*step.input]) {
    run.results[0].push_back(*inputs_[*step.input]);
    return absl::OkStatus();
  }
  run.operands.reserve(step.operands.size());
  for (const Pipeline::Operand& operand : step.operands) {
    absl::StatusOr<Tensors> value = Fetch(operand.source, run.context.budget());
    RETURN_IF_ERROR(WithContext(operand.field, value.status()));
    run.operands.push_back(*std::move(value));
  }
  RETURN_IF_ERROR(RepeatContext(step, run));
  return step.op->Run(run);
}

absl::Status PipelineRun::RepeatContext(const Pipeline::Step& step, StepRun& run) const {
  std::optional<int64_t> items;
  for (size_t i = 0; i < step.operands.size(); ++i) {
    if (!step.Repeats(i)) continue;
    for (size_t other = 0; !items && other < step.operands.size(); ++other) {
      const Tensors& value = run.operands[other];
      if (step.operands[other].scope == Pipeline::Scope::kItems && step.op->takes_rows(other) &&
          !value.empty() && value[0].rank() > 0) {
        items = value[0].shape()[0];
      }
    }
    if (!items) break;
    for (Tensor& value : run.operands[i]) {
      absl::StatusOr<Tensor> repeated = RepeatRow(value, *items, run.context.budget());
      RETURN_IF_ERROR(WithContext(step.operands[i].field, repeated.status()));
      value = *std::move(repeated);
    }
  }
  return absl::OkStatus();
}

// By the other outputs, or else by the inputs.
absl::StatusOr<int64_t> PipelineRun::CountItems() const {
  std::set<int64_t> counts;
  for (const Pipeline::Output& output : pipeline_.outputs_) {
    if (pipeline_.ScopeOf(output.source) != Pipeline::Scope::kItems) continue;
    ASSIGN_OR_RETURN(const Tensors value, Fetch(output.source, context_.budget()));
    if (value[0].rank() > 0) counts.insert(value[0].shape()[0]);
  }
  const bool by_inputs = counts.empty();
  for (size_t i = 0; by_inputs && i < inputs_.size(); ++i) {
    if (pipeline_.inputs_[i].is_context || !inputs_[i] || inputs_[i]->rank() == 0) continue;
    counts.insert(inputs_[i]->shape()[0]);
  }
  if (counts.size() == 1) return *counts.begin();
  return InvalidArgument("it is context, but the other {} do not agree on a number of items",
                         by_inputs ? "inputs" : "outputs");
}

absl::StatusOr<Tensors> PipelineRun::Fetch(const Pipeline::Source& source, Budget& budget) const {
  const std::span<const Tensor> list =
      source.step ? std::span<const Tensor>(steps_[*source.step].results[source.index])
                  : std::span(&*inputs_[source.index], 1);
  if (!source.element) {
    RETURN_IF_ERROR(budget.Charge("the list", list.size(), sizeof(Tensor)));
    return Tensors(list.begin(), list.end());
  }
  if (*source.element >= list.size()) {
    return InvalidArgument("element {} is wanted, but step {} gave {}", *source.element,
                           Quoted(pipeline_.steps_[*source.step].name), list.size());
  }
  if (!source.column) return Tensors{list[*source.element]};
  ASSIGN_OR_RETURN(Tensor column, TakeColumn(list[*source.element], *source.column, budget));
  return Tensors{std::move(column)};
}

absl::StatusOr<Tensor> PipelineRun::FetchOutput(const Pipeline::Output& output) {
  ASSIGN_OR_RETURN(Tensors value, Fetch(output.source, context_.budget()));
  if (pipeline_.Repeats(output)) {
    if (!items_) {
      ASSIGN_OR_RETURN(items_, CountItems());
    }
    ASSIGN_OR_RETURN(value[0], RepeatRow(value[0], *items_, context_.budget()));
  }
  if (output.spec) RETURN_IF_ERROR(CheckFits(ValueSpec::Of(value[0]), *output.spec));
  return std::move(value[0]);
}

}  // namespace tensorops
