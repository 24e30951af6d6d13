// Which of a pipeline's models depend on the items alone, and when their rows may be cached.

#include <algorithm>
#include <utility>

#include "core/maps/live_rows.h"
#include "core/pipeline/pipeline.h"

namespace tensorops {

bool Pipeline::IsOfItemsAlone(const Step& step) const {
  if (step.scope != Scope::kItems) return false;
  if (step.input) return true;
  if (!step.op->maps_rows()) return false;
  for (size_t i = 0; i < step.operands.size(); ++i) {
    const Source& source = step.operands[i].source;
    const auto is_its_key = [&](const Step& other) {
      return other.input && !other.operands[0].source.step &&
             other.operands[0].source.index == source.index;
    };
    const bool is_of_items = source.step ? steps_[*source.step].is_of_items_alone
                                         : step.operands[i].scope == Scope::kItems &&
                                               std::ranges::any_of(steps_, is_its_key);
    if (!is_of_items || !step.op->takes_rows(i)) return false;
  }
  return true;
}

std::unique_ptr<Pipeline::ItemModel> Pipeline::NewItemModel(size_t step) const {
  auto model = std::make_unique<ItemModel>();
  std::vector<bool> is_behind(step + 1), is_source(inputs_.size()), is_key(inputs_.size());
  is_behind[step] = true;
  for (size_t i = step + 1; i-- != 0;) {
    if (!is_behind[i]) continue;
    model->steps.push_back(i);
    for (const Operand& operand : steps_[i].operands) {
      const Source& source = operand.source;
      (source.step ? is_behind[*source.step] : is_key[source.index]) = true;
      const std::optional<size_t> input = source.step ? steps_[*source.step].input : source.index;
      if (input && !steps_[i].input) is_source[*input] = true;
    }
  }
  std::ranges::reverse(model->steps);
  for (size_t input = 0; input < inputs_.size(); ++input) {
    if (is_key[input]) model->keys.push_back(input);
    if (is_source[input]) model->sources.push_back(input);
  }
  return model;
}

// An op that pools, joins or pads across its rows shows it in a shape, for one of two counts.
bool Pipeline::KeepsRowsApart(const ItemModel& model, Inputs inputs, Maps maps) const {
  for (const int64_t rows : {2, 3}) {
    std::vector<ValueSpec> keys(inputs.size());
    for (const size_t key : model.keys)
      (keys[key] = ValueSpec::Of(*inputs[key])).shape->front() = rows;
    OperandSpecs specs(steps_.size());
    for (const size_t step : model.steps) {
      for (const Operand& operand : steps_[step].operands) {
        const std::optional<Shape>& shape =
            specs[step]
                .emplace_back(Infer(operand.source, specs, maps, keys).value_or(ValueSpec()))
                .shape;
        if (!shape || shape->empty() || shape->front() != rows) return false;
        if (std::ranges::count(*shape, -1) != 0) return false;
      }
      // More is known of a model by now than when its step was added.
      if (!IsOfItemsAlone(steps_[step])) return false;
      if (!steps_[step].op->Check(TypesOf(step, specs, maps)).ok()) return false;
    }
    const size_t last = model.steps.back();
    for (size_t output = 0; output < steps_[last].op->list_size(); ++output) {
      const auto spec = Infer({.step = last, .element = output}, specs, maps);
      if (!spec.ok() || spec->dtype.value_or(DType::kString) == DType::kString) return false;
    }
  }
  return true;
}

std::shared_ptr<const RowFunction::Version> Pipeline::VersionOf(ItemModel& model, Inputs inputs,
                                                                Maps maps) const {
  absl::InlinedVector<uint64_t, 128> basis;
  const auto add_sizes = [&](std::span<const int64_t> sizes) {
    basis.push_back(sizes.size());
    basis.insert(basis.end(), sizes.begin(), sizes.end());
  };
  for (const size_t key : model.keys) {
    const Shape& shape = inputs[key]->shape();
    if (shape.empty() || shape[0] == 0 || shape[0] != inputs[model.keys[0]]->shape()[0]) {
      return nullptr;
    }
    add_sizes(std::span(shape).subspan(1));
  }
  for (const size_t index : model.steps) {
    const Step& step = steps_[index];
    if (!step.is_lookup()) continue;
    const Map& map = *maps[*step.map];
    if (step.input) {
      // What a caller passes in place of a column is unlikely to come again.
      if (inputs[*step.input] || !map.spec()) return nullptr;
      add_sizes(map.spec()->value.shape);
    } else {
      const std::optional<uint64_t> revision = map.revision();
      if (!revision || Expires(map)) return nullptr;
      basis.push_back(*revision);
    }
  }
  return model.function.VersionFor(basis, [&] { return KeepsRowsApart(model, inputs, maps); });
}

}  // namespace tensorops
