#include "client/load/dlrm.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <string>

#include "client/load/draws.h"
#include "client/load/synthetic_rows.h"
#include "core/base/status.h"

namespace tensorops::load {
namespace {

constexpr char kDense[] = "dense";
constexpr char kBuckets[] = "buckets";

// A map, and the input and output that belong to it.
struct Table {
  std::string map_name;
  int64_t width;
  std::string input;
  std::string output;
  Stock keys;
};

struct Model {
  std::string PipelineText() const {
    std::string columns;
    for (const std::vector<float>& column : boundaries) {
      // The parser reads doubles, and so gets these back exactly.
      const std::vector<double> wide(column.begin(), column.end());
      columns += fmt::format("column_boundaries {{ values: [{}] }} ", fmt::join(wide, ", "));
    }
    std::string text = fmt::format(R"(
        inputs {{ key: "{0}" value {{ dtype: DT_FLOAT shape: [-1, {1}] }} }}
        steps {{ name: "bin" bind {{ key: "input" value: "{0}" }} bucketize {{ {2} }} }}
        outputs {{ key: "{3}" value {{ reference: "bin.output" }} }})",
                                   kDense, boundaries.size(), columns, kBuckets);
    for (const Table& table : tables) {
      text += fmt::format(R"(
          inputs {{ key: "{0}" value {{ dtype: DT_INT64 shape: [-1, -1] }} }}
          steps {{ name: "{1}" bind {{ key: "keys" value: "{0}" }}
                   batch_lookup {{ map_name: "{2}" combiner: {3} }} }}
          outputs {{ key: "{1}" value {{ reference: "{1}.values" }} }})",
                          table.input, table.output, table.map_name, static_cast<int>(combiner));
    }
    return text;
  }

  ByName<Tensor> DrawInputs(Random& random) const {
    ByName<Tensor> inputs = {{kDense, dense.Take(random)}};
    for (const Table& table : tables) inputs.emplace(table.input, table.keys.Take(random));
    return inputs;
  }

  Tensor Buckets(const Tensor& values) const {
    TensorBuilder buckets(DType::kInt32, values.shape(), values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const std::vector<float>& column = boundaries[i % boundaries.size()];
      const auto above = std::upper_bound(column.begin(), column.end(), values.values<float>()[i]);
      buckets.values<int32_t>()[i] = static_cast<int32_t>(above - column.begin());
    }
    return std::move(buckets).Finish();
  }

  bool IsRight(const ByName<Tensor>& inputs, const ByName<Tensor>& outputs) const {
    const auto gives = [&](std::string_view name, const Tensor& answer) {
      const auto output = outputs.find(name);
      return output != outputs.end() && output->second == answer;
    };
    return gives(kBuckets, Buckets(inputs.at(kDense))) &&
           std::all_of(tables.begin(), tables.end(), [&](const Table& table) {
             return gives(table.output,
                          PooledSyntheticValues(inputs.at(table.input), table.width, combiner));
           });
  }

  Combiner combiner;
  Stock dense;
  // A list for each dense column.
  std::vector<std::vector<float>> boundaries = {};
  std::vector<Table> tables = {};
};

}  // namespace

absl::StatusOr<CallKind> BuildDlrmCalls(const CallPlan& plan, const std::vector<TargetMap>& maps,
                                        Random& random) {
  const int64_t spare = Stock::Spare(plan.maps.size() + 1);
  const int64_t floats = plan.size * plan.columns;
  const int64_t keys = plan.size * plan.bag_size;
  const auto model = std::make_shared<Model>(
      Model{plan.combiner.value_or(Combiner::kSum),
            Stock(DrawFloats(floats + spare, random), floats, {plan.size, plan.columns})});
  for (int64_t column = 0; column < plan.columns; ++column) {
    model->boundaries.push_back(DrawBoundaries(plan.boundaries, random));
  }
  size_t bytes = static_cast<size_t>(floats) * (sizeof(float) + sizeof(int32_t));
  for (const size_t index : plan.maps) {
    const TargetMap& map = maps[index];
    const size_t number = model->tables.size();
    model->tables.push_back({map.name, map.synthetic_width.value_or(0),
                             fmt::format("keys{}", number), fmt::format("pooled{}", number),
                             Stock(KeyDrawer(map, plan.zipf).Draw(keys + spare, random), keys,
                                   {plan.size, plan.bag_size})});
    bytes += static_cast<size_t>(plan.size) * map.row_bytes;
  }
  ASSIGN_OR_RETURN(const PipelineSpec pipeline,
                   PipelineSpec::Parse(model->PipelineText(), PipelineSpec::Format::kText));

  const auto build = [model, pipeline](Random& random, bool check) -> Send {
    const auto inputs = std::make_shared<const ByName<Tensor>>(model->DrawInputs(random));
    return [&model = *model, &pipeline, inputs, check](const AsyncClient& client,
                                                       OnOutcome on_outcome) {
      const auto is_right = [&model, inputs](const PipelineResult& reply) {
        return model.IsRight(*inputs, reply.outputs);
      };
      Watch(client.RunPipeline(pipeline, *inputs), check, is_right, std::move(on_outcome));
    };
  };
  return CallKind{build, bytes};
}

}  // namespace tensorops::load
