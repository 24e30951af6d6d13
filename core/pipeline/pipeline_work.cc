#include <algorithm>

#include "core/pipeline/pipeline.h"

namespace tensorops {
namespace {

// In nanoseconds, whatever the tensors' sizes.
constexpr double kWorkPerStep = 1000;
constexpr double kWorkPerReference = 150;

bool MayHoldStrings(const Map& map) {
  return !map.spec() || map.spec()->value.dtype == DType::kString;
}

}  // namespace

Work Pipeline::EstimateWork(std::span<const ValueSpec> inputs, double string_bytes, Maps maps,
                            double limit) const {
  Work work{kWorkPerStep * static_cast<double>(steps_.size()) +
            kWorkPerReference * static_cast<double>(inputs_.size() + bindings_ + outputs_.size())};
  if (!work.Within(limit)) return work;
  string_bytes = std::max(string_bytes, constant_string_bytes_);
  for (const Step& step : steps_) {
    if (!step.map) continue;
    const std::shared_ptr<Map>& map = maps[*step.map];
    if (map == nullptr) return work;  // The run fails before its first step.
    if (step.is_lookup() && MayHoldStrings(*map)) {
      string_bytes = std::max(string_bytes, static_cast<double>(map->largest_value_bytes()));
    }
  }
  // No fewer than the items, if there is an input for each.
  int64_t items = 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].shape && inputs_[i].stored_step) continue;
    work += WorkToCopy(inputs[i], string_bytes);
    if (inputs[i].shape && !inputs[i].shape->empty() && !inputs_[i].is_context) {
      items = std::max(items, inputs[i].shape->front());
    }
  }
  const auto repeated = [&](ValueSpec value) {
    if (value.shape && !value.shape->empty()) value.shape->front() = items;
    return value;
  };

  // By step, and then by result or by a model's output. Nothing is known of other lists' elements.
  std::vector<absl::InlinedVector<ValueSpec, 2>> results(steps_.size());
  const auto whole = [&](const Source& source) -> const ValueSpec& {
    static const ValueSpec unknown;
    if (!source.step) return inputs[source.index];
    const auto& known = results[*source.step];
    if (!steps_[*source.step].op->runs_model()) return known[source.index];
    return source.element && *source.element < known.size() ? known[*source.element] : unknown;
  };
  std::vector<ValueSpec> operands;
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    if (step.input && inputs[*step.input].shape) {
      results[index].push_back(inputs[*step.input]);
      continue;
    }
    operands.clear();
    for (const Operand& operand : step.operands) {
      ValueSpec& value = operands.emplace_back(whole(operand.source));
      if (operand.source.column && value.shape && !value.shape->empty()) value.shape->pop_back();
      if (step.Repeats(operands.size() - 1)) value = repeated(std::move(value));
      work += WorkToCopy(value, string_bytes);
    }
    // So the ops are asked only about small, known shapes.
    if (!work.Within(limit)) return work;

    StepTypes types{.operands = operands, .string_bytes = string_bytes};
    if (step.map) {
      const Map& map = *maps[*step.map];
      types.map = map.spec() ? &*map.spec() : nullptr;
      types.value_bytes = static_cast<double>(map.largest_value_bytes());
    }
    work += step.op->EstimateWork(types);
    if (step.op->runs_model()) {
      for (size_t output = 0; output < step.op->list_size(); ++output) {
        results[index].push_back(step.op->Infer(types, 0, output).value_or(ValueSpec()));
      }
      continue;
    }
    for (const ResultField& field : step.op->results()) {
      ValueSpec result;
      if (!field.repeated)
        result = step.op->Infer(types, results[index].size(), 0).value_or(result);
      if (MostElements(result) != Work::kUnbounded) work += WorkToCopy(result, string_bytes);
      results[index].push_back(std::move(result));
    }
  }
  // The reply shares an output's numbers, but not a column of them, nor strings.
  for (const Output& output : outputs_) {
    const ValueSpec& value = whole(output.source);
    if (Repeats(output)) {
      work += WorkToCopy(repeated(value), string_bytes);
    } else if (output.source.column || value.dtype == DType::kString) {
      work += WorkToCopy(value, string_bytes);
    }
  }
  return work;
}

}  // namespace tensorops
