#include "client/load/workload/pipelines.h"
#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <memory>
#include <string>
#include "client/cpp/pipelines.h"
#include "client/formats/files.h"
#include "client/io/literal.h"
#include "client/io/text.h"
#include "client/load/workload/call_kind.h"
#include "client/load/workload/known_answers.h"
#include "client/load/workload/synthetic_rows.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops::load {
namespace {

using cli::Literal;

constexpr char kDense[] = "dense";
// All tables share this input for the weights of their bags.
constexpr char kWeights[] = "weights";
constexpr char kBuckets[] = "buckets";

// A map, and the input and output that belong to it.
struct Table {
  std::string map_name;
  int64_t width;
  RowEncoding encoding;
  std::string input;
  std::string output;
  InputPool keys;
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
    std::string bind_weights;
    if (weights) {
      text += fmt::format(R"(inputs {{ key: "{}" value {{ dtype: DT_FLOAT shape: [-1, -1] }} }})",
                          kWeights);
      bind_weights = fmt::format(R"(bind {{ key: "weights" value: "{}" }})", kWeights);
    }
    for (const Table& table : tables) {
      text += fmt::format(R"(
          inputs {{ key: "{0}" value {{ dtype: DT_INT64 shape: [-1, -1] }} }}
          steps {{ name: "{1}" bind {{ key: "keys" value: "{0}" }} {5}
                   batch_lookup {{ map_name: "{2}" combiner: {3} arithmetic: {4} }} }}
          outputs {{ key: "{1}" value {{ reference: "{1}.values" }} }})",
                          table.input, table.output, table.map_name, static_cast<int>(combiner),
                          static_cast<int>(arithmetic), bind_weights);
    }
    return text;
  }

  ByName<Tensor> DrawInputs(Random& random) const {
    ByName<Tensor> inputs = {{kDense, dense.Take(random)}};
    if (weights) inputs.emplace(kWeights, weights->Take(random));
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
    Pooling pooling = {.combiner = combiner};
    if (weights) pooling.weights = inputs.at(kWeights);
    return gives(kBuckets, Buckets(inputs.at(kDense))) &&
           std::all_of(tables.begin(), tables.end(), [&](const Table& table) {
             return gives(table.output, PooledSyntheticValues(inputs.at(table.input), table.width,
                                                              table.encoding, pooling));
           });
  }

  Combiner combiner;
  Arithmetic arithmetic;
  InputPool dense;
  std::optional<InputPool> weights = {};
  // A list for each dense column.
  std::vector<std::vector<float>> boundaries = {};
  std::vector<Table> tables = {};
};

// Makes the pool of one input.
struct InputMaker {
  absl::StatusOr<InputPool> Make(const Client& server, const Controls& controls) {
    if (plan.value || !plan.file.empty()) return Given();
    ASSIGN_OR_RETURN(const Shape shape, ChooseShape());
    const auto count = static_cast<int64_t>(*CountElements(shape));
    if (!plan.map.empty()) {
      ASSIGN_OR_RETURN(const TargetMap map,
                       SampleExisting(server, {.name = plan.map, .rows = plan.rows}, controls));
      return Keys(KeyDrawer(map, plan.zipf), count, shape);
    }
    if (!plan.range && !IsFloat(spec.dtype)) {
      return InvalidArgument(
          R"(it is {}, so a scenario needs to give it a "map", "range", "value" or "file")",
          cli::NameOf(spec));
    }
    ASSIGN_OR_RETURN(const Tensor numbers, plan.range ? DrawInRange(*plan.range, count + extra)
                                                      : DrawFloats(count + extra, random));
    ASSIGN_OR_RETURN(Tensor all, ConvertNumbers(numbers, spec.dtype));
    return InputPool(std::move(all), count, shape);
  }

  absl::StatusOr<Tensor> ReadGiven() const {
    const cli::TypeChoice type = {.expected_dtype = spec.dtype};
    if (plan.value) return cli::ToTensor(*plan.value, type);
    ASSIGN_OR_RETURN(cli::Input input, cli::Input::Open(plan.file));
    return cli::ReadTensor(input, {}, {type});
  }

  absl::StatusOr<InputPool> Given() const {
    ASSIGN_OR_RETURN(const Tensor read, ReadGiven());
    ASSIGN_OR_RETURN(const Tensor tensor,
                     ConvertNumbers(cli::WithDeclaredAxes(read, spec.shape), spec.dtype));
    ASSIGN_OR_RETURN(Tensor one_row, tensor.Reshape({1, static_cast<int64_t>(tensor.size())}));
    return InputPool(std::move(one_row), 1, tensor.shape());
  }

  absl::StatusOr<Shape> ChooseShape() const {
    Shape shape = spec.shape;
    int64_t free_size = plan.size;
    for (int64_t& size : shape) {
      if (size < 0) size = std::exchange(free_size, plan.bag_size);
    }
    if (CountElements(shape).value_or(SIZE_MAX) <= kMaxElements) return shape;
    return InvalidArgument("the shape {} is over the limit of {} elements", ShapeText(shape),
                           kMaxElements);
  }

  absl::StatusOr<InputPool> Keys(const KeyDrawer& drawer, int64_t count, const Shape& shape) {
    const Tensor key = drawer.Draw(1, random);
    const auto key_size = static_cast<int64_t>(key.size());
    if (count % key_size != 0) {
      return InvalidArgument("the shape {} does not hold keys of {}, which are {}",
                             ShapeText(shape), Quoted(plan.map), cli::NameOf(cli::RowSpec(key)));
    }
    absl::StatusOr<Tensor> all =
        ConvertNumbers(drawer.Draw((count + extra) / key_size, random), spec.dtype);
    if (!all.ok()) return WithContext("a batch of the keys of " + Quoted(plan.map), all.status());
    return InputPool(*std::move(all), count / key_size, shape);
  }

  absl::StatusOr<Tensor> DrawInRange(const Literal& range, int64_t count) {
    if (IsFloat(spec.dtype))
      return DrawUniform<std::uniform_real_distribution<double>>(range, count);
    return DrawUniform<std::uniform_int_distribution<int64_t>>(range, count);
  }

  template <typename Distribution, typename T = typename Distribution::result_type>
  absl::StatusOr<Tensor> DrawUniform(const Literal& range, int64_t count) {
    const absl::StatusOr<Tensor> read = cli::ToTensor(range, {.dtype = DTypeOf<T>()});
    if (!read.ok()) return WithContext("range", read.status());
    const std::span<const T> ends = read->values<T>();
    if (read->shape() != Shape{2} || ends[0] > ends[1] ||
        !std::isfinite(static_cast<double>(ends[1]) - static_cast<double>(ends[0]))) {
      return InvalidArgument("range needs two finite numbers: the least, then the greatest");
    }
    RETURN_IF_ERROR(WithContext("range", ConvertNumbers(*read, spec.dtype).status()));
    return Tensor::Vector<T>(DrawVector<T>(count, Distribution(ends[0], ends[1]), random));
  }

  const InputPlan& plan;
  const TensorSpec& spec;
  const int64_t extra;
  Random& random;
};

absl::StatusOr<ByName<InputPool>> MakeStocks(const CallPlan& call, const VersionedPipeline& info,
                                             const Client& server, const Controls& controls,
                                             Random& random) {
  const PipelineSpec& pipeline = info.pipeline;
  for (const auto& [name, plan] : call.inputs) {
    if (!pipeline.inputs().contains(name))
      return InvalidArgument("it has no input {}", Quoted(name));
  }
  ByName<std::string> maps = client_internal::MapsByKeys(pipeline);
  if (!info.maps.empty()) {
    // A published version's map names need not be the names that ListMaps shows.
    ASSIGN_OR_RETURN(const std::vector<MapInfo> listed, server.ListMaps());
    for (auto& [input, name] : maps) {
      const auto bound = info.maps.find(name);
      for (const MapInfo& map : listed) {
        if (bound != info.maps.end() && map.map_id == bound->second) name = map.name;
      }
    }
  }
  for (auto& [input, name] : maps) {
    if (info.followed.contains(name)) name = info.followed.at(name);
  }
  for (const auto& [input, table] : client_internal::TablesByKeys(pipeline)) {
    ASSIGN_OR_RETURN(const std::vector<TableInfo> listed, server.ListTables(table));
    if (!listed.empty()) maps[input] = listed[0].map_names.at(0);
  }
  ByName<InputPool> pools;
  for (const auto& [name, spec] : pipeline.inputs()) {
    if (pipeline.is_stored(name) && !call.inputs.contains(name)) continue;
    InputPlan plan = call.inputs.contains(name) ? call.inputs.at(name) : call.DefaultInput();
    if (plan.map.empty() && !plan.range) plan.map = maps[name];
    absl::StatusOr<InputPool> pool =
        InputMaker{plan, spec, InputPool::ExtraElements(pipeline.inputs().size()), random}.Make(
            server, controls);
    if (!pool.ok()) return WithContext("input " + Quoted(name), pool.status());
    pools.emplace(name, *std::move(pool));
  }
  return pools;
}

ByName<Tensor> TakeEach(const ByName<InputPool>& pools, Random& random) {
  ByName<Tensor> inputs;
  for (const auto& [name, pool] : pools) inputs.emplace(name, pool.Take(random));
  return inputs;
}

size_t BytesOf(const ByName<Tensor>& tensors) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes().size() + TextBytes(tensor);
  return bytes;
}

// The inputs of the calls whose answers are checked.
std::vector<ByName<Tensor>> DrawSamples(const ByName<InputPool>& pools, Random& random) {
  // Enough that a reply which reaches the wrong caller is a wrong answer.
  std::vector<ByName<Tensor>> samples(16);
  for (ByName<Tensor>& inputs : samples) inputs = TakeEach(pools, random);
  return samples;
}

absl::StatusOr<CallKind> Build(const CallPlan& plan, const VersionedPipeline& info,
                               std::span<const Client> servers, const RunNamed& run,
                               const Controls& controls, Random& random) {
  const Client& server = servers.front();
  ASSIGN_OR_RETURN(ByName<InputPool> pools, MakeStocks(plan, info, server, controls, random));
  // A pipeline from a server's directory is always version 1, and is bound to no maps.
  const bool is_published = !info.maps.empty() || info.version > 1 || info.versions.size() > 1;
  const bool is_bound = is_published && info.followed.empty();
  KnownAnswers::Rules rules = {.version = plan.version,
                               .may_change = plan.changes.value_or(!is_bound),
                               .maps_follow_version = is_bound,
                               .runs_model = client_internal::RunsModel(info.pipeline)};
  std::vector<ByName<Tensor>> samples = DrawSamples(pools, random);
  for (const Client& other : servers.subspan(1)) {
    // Servers that share no store give their maps ids of their own.
    const auto listed = other.ListPipelineVersions(plan.pipeline, is_published ? info.version : 0);
    rules.maps_follow_version &=
        listed.ok() && !listed->empty() && listed->front().maps == info.maps;
  }
  const auto answers = std::make_shared<KnownAnswers>(rules);
  size_t bytes = 0;
  for (size_t sample = 0; sample < samples.size() && !controls.stop; ++sample) {
    const Clock::time_point sent = Clock::now();
    ASSIGN_OR_RETURN(const VersionedResult result,
                     server.RunPipelineVersion(plan.pipeline, plan.version, samples[sample]));
    answers->Compare(sample, sent, result);
    bytes = BytesOf(samples[sample]) + BytesOf(result.outputs);
  }

  const auto build = [name = plan.pipeline, version = plan.version, pools = std::move(pools),
                      samples = std::move(samples), answers,
                      run](Random& random, bool check) -> Send {
    std::optional<size_t> sample;
    if (check) sample = random() % samples.size();
    return [&name, &run, &answers = *answers, version, sample,
            inputs = sample ? samples[*sample] : TakeEach(pools, random)](const AsyncClient& client,
                                                                          OnOutcome on_outcome) {
      const Clock::time_point sent = Clock::now();
      run(client, name, version, inputs,
          [&answers, sample, sent,
           on_outcome = std::move(on_outcome)](const ResultOf<VersionedResult>& reply) {
            Outcome outcome = {.time = Clock::now(), .status = reply.status()};
            if (sample && reply.ok()) outcome.answer = answers.Compare(*sample, sent, *reply);
            on_outcome(outcome);
          });
    };
  };
  return CallKind{build, bytes};
}

}  // namespace

absl::StatusOr<CallKind> BuildDlrmCalls(const CallPlan& plan, const std::vector<TargetMap>& maps,
                                        Random& random) {
  const int64_t extra = InputPool::ExtraElements(plan.maps.size() + 1);
  const int64_t floats = plan.size * plan.columns;
  const int64_t keys = plan.size * plan.bag_size;
  const auto model = std::make_shared<Model>(
      Model{plan.combiner.value_or(Combiner::kSum), plan.arithmetic,
            InputPool(DrawFloats(floats + extra, random), floats, {plan.size, plan.columns})});
  if (plan.weighted) {
    model->weights = InputPool(DrawWeights(keys + extra, random), keys, {plan.size, plan.bag_size});
  }
  for (int64_t column = 0; column < plan.columns; ++column) {
    model->boundaries.push_back(DrawBoundaries(plan.boundaries, random));
  }
  size_t bytes = static_cast<size_t>(floats) * (sizeof(float) + sizeof(int32_t));
  for (const size_t index : plan.maps) {
    const TargetMap& map = maps[index];
    const size_t number = model->tables.size();
    model->tables.push_back({map.name, map.synthetic_width.value_or(0), map.encoding,
                             fmt::format("keys{}", number), fmt::format("pooled{}", number),
                             InputPool(KeyDrawer(map, plan.zipf).Draw(keys + extra, random), keys,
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

absl::StatusOr<CallKind> BuildServerPipelineCalls(const CallPlan& plan,
                                                  std::span<const Client> servers,
                                                  const RunNamed& run, const Controls& controls,
                                                  Random& random) {
  ASSIGN_OR_RETURN(const VersionedPipeline info,
                   client_internal::FindPipeline(servers.front(), plan.pipeline, plan.version));
  absl::StatusOr<CallKind> kind = Build(plan, info, servers, run, controls, random);
  if (!kind.ok()) return WithContext("pipeline " + Quoted(plan.pipeline), kind.status());
  return kind;
}

}  // namespace tensorops::load
