#include "client/load/server_pipeline.h"

#include <cmath>
#include <string>

#include "client/cli/io/json.h"
#include "client/cli/io/tensor_files.h"
#include "client/cli/io/type_names.h"
#include "client/cli/named_pipeline.h"
#include "client/cpp/conversion.h"
#include "client/cpp/floats.h"
#include "client/load/draws.h"
#include "client/load/members.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops::load {
namespace {

using client_internal::ConvertNumbers;

// Null if a member on the way is absent.
const Literal* Follow(const Literal& root, std::initializer_list<std::string_view> path) {
  const Literal* value = &root;
  for (const std::string_view name : path) {
    const auto member = FindNamed(value->items, name);
    if (member == value->items.end()) return nullptr;
    value = &*member;
  }
  return value;
}

// From each reference that a step looks up, to the map of the first such step.
absl::StatusOr<ByName<std::string>> MapsByKeys(const PipelineSpec& pipeline) {
  ASSIGN_OR_RETURN(const std::string json, pipeline.ToText(PipelineSpec::Format::kJson));
  cli::Input input = cli::Input::FromBytes("", json);
  ASSIGN_OR_RETURN(const Literal root, cli::ParseJson(input));
  ByName<std::string> maps;
  const Literal* const steps = Follow(root, {"steps"});
  if (steps == nullptr) return maps;
  for (const Literal& step : steps->items) {
    for (const auto& [op, field] :
         {std::pair("batch_lookup", "keys"), {"tensor_map_lookup", "key"}}) {
      const Literal* const keys = Follow(step, {"bind", field});
      const Literal* const map = Follow(step, {op, "map_name"});
      if (keys != nullptr && map != nullptr) maps.emplace(keys->text, map->text);
    }
  }
  return maps;
}

bool IsFloat(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return kIsFloat<T>; });
}

// Makes the stock of one input.
struct InputMaker {
  absl::StatusOr<Stock> Make(const Client& server, const Controls& controls) {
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
    ASSIGN_OR_RETURN(const Tensor numbers, plan.range ? DrawInRange(*plan.range, count + spare)
                                                      : DrawFloats(count + spare, random));
    ASSIGN_OR_RETURN(Tensor all, ConvertNumbers(numbers, spec.dtype));
    return Stock(std::move(all), count, shape);
  }

  absl::StatusOr<Tensor> ReadGiven() const {
    const cli::TypeChoice type = {.expected_dtype = spec.dtype};
    if (plan.value) return cli::ToTensor(*plan.value, type);
    ASSIGN_OR_RETURN(cli::Input input, cli::Input::Open(plan.file));
    return cli::ReadTensor(input, {}, {type});
  }

  absl::StatusOr<Stock> Given() const {
    ASSIGN_OR_RETURN(const Tensor read, ReadGiven());
    ASSIGN_OR_RETURN(const Tensor tensor,
                     ConvertNumbers(cli::WithDeclaredAxes(read, spec.shape), spec.dtype));
    ASSIGN_OR_RETURN(Tensor one_row, tensor.Reshape({1, static_cast<int64_t>(tensor.size())}));
    return Stock(std::move(one_row), 1, tensor.shape());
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

  absl::StatusOr<Stock> Keys(const KeyDrawer& drawer, int64_t count, const Shape& shape) {
    const Tensor key = drawer.Draw(1, random);
    const auto key_size = static_cast<int64_t>(key.size());
    if (count % key_size != 0) {
      return InvalidArgument("the shape {} does not hold keys of {}, which are {}",
                             ShapeText(shape), Quoted(plan.map), cli::NameOf(cli::RowSpec(key)));
    }
    absl::StatusOr<Tensor> all =
        ConvertNumbers(drawer.Draw((count + spare) / key_size, random), spec.dtype);
    if (!all.ok()) return WithContext("a batch of the keys of " + Quoted(plan.map), all.status());
    return Stock(*std::move(all), count / key_size, shape);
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
  const int64_t spare;
  Random& random;
};

absl::StatusOr<ByName<Stock>> MakeStocks(const CallPlan& call, const PipelineSpec& pipeline,
                                         const Client& server, const Controls& controls,
                                         Random& random) {
  for (const auto& [name, plan] : call.inputs) {
    if (!pipeline.inputs().contains(name))
      return InvalidArgument("it has no input {}", Quoted(name));
  }
  ASSIGN_OR_RETURN(ByName<std::string> maps, MapsByKeys(pipeline));
  ByName<Stock> stocks;
  for (const auto& [name, spec] : pipeline.inputs()) {
    InputPlan plan = call.inputs.contains(name) ? call.inputs.at(name) : call.DefaultInput();
    if (plan.map.empty() && !plan.range) plan.map = maps[name];
    absl::StatusOr<Stock> stock =
        InputMaker{plan, spec, Stock::Spare(pipeline.inputs().size()), random}.Make(server,
                                                                                    controls);
    if (!stock.ok()) return WithContext("input " + Quoted(name), stock.status());
    stocks.emplace(name, *std::move(stock));
  }
  return stocks;
}

ByName<Tensor> TakeEach(const ByName<Stock>& stocks, Random& random) {
  ByName<Tensor> inputs;
  for (const auto& [name, stock] : stocks) inputs.emplace(name, stock.Take(random));
  return inputs;
}

size_t BytesOf(const ByName<Tensor>& tensors) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes().size() + TextBytes(tensor);
  return bytes;
}

absl::StatusOr<CallKind> Build(const CallPlan& plan, const PipelineSpec& pipeline,
                               const Client& server, const Controls& controls, Random& random) {
  ASSIGN_OR_RETURN(ByName<Stock> stocks, MakeStocks(plan, pipeline, server, controls, random));
  const ByName<Tensor> trial = TakeEach(stocks, random);
  ASSIGN_OR_RETURN(const PipelineResult result, server.RunPipeline(plan.pipeline, trial));
  const auto build = [name = plan.pipeline, stocks = std::move(stocks)](Random& random,
                                                                        bool) -> Send {
    return [&name, inputs = TakeEach(stocks, random)](const AsyncClient& client,
                                                      OnOutcome on_outcome) {
      client.RunPipeline(name, inputs)
          .OnDone([on_outcome = std::move(on_outcome)](const ResultOf<PipelineResult>& reply) {
            on_outcome({.time = Clock::now(), .status = reply.status()});
          });
    };
  };
  return CallKind{build, BytesOf(trial) + BytesOf(result.outputs)};
}

}  // namespace

absl::StatusOr<CallKind> BuildServerPipelineCalls(const CallPlan& plan, const Client& server,
                                                  const Controls& controls, Random& random) {
  ASSIGN_OR_RETURN(const PipelineSpec pipeline, cli::FindPipeline(server, plan.pipeline));
  absl::StatusOr<CallKind> kind = Build(plan, pipeline, server, controls, random);
  if (!kind.ok()) return WithContext("pipeline " + Quoted(plan.pipeline), kind.status());
  return kind;
}

}  // namespace tensorops::load
