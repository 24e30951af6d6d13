#include "server/services/pipeline_checks.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/pipeline/pipeline_run.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "core/tensor/tolerance.h"
#include "server/services/pipeline_runs.h"

namespace tensorops::server {
namespace {

std::string_view BytesOfElement(const Tensor& tensor, size_t index) {
  if (tensor.dtype() == DType::kString) return tensor.values<std::string_view>()[index];
  const size_t width = ElementBytes(tensor.dtype());
  return tensor.bytes().substr(index * width, width);
}

// A float comes with its bits, since two that differ can read the same.
std::string TextOfElement(const Tensor& tensor, size_t index) {
  const std::string_view bytes = BytesOfElement(tensor, index);
  return VisitDType(tensor.dtype(), [&]<typename T>(T) -> std::string {
    const T value = tensor.values<T>()[index];
    if constexpr (std::is_same_v<T, std::string_view>) {
      return Quoted(value);
    } else if constexpr (std::is_integral_v<T>) {
      return fmt::format("{}", +value);
    } else {
      const std::string bits = absl::BytesToHexString(std::string(bytes.rbegin(), bytes.rend()));
      if constexpr (kIsFloat<T>) {
        return fmt::format("{:.9g} (0x{})", Widen(value), bits);
      } else {
        return fmt::format("({}, {}) (0x{})", value.real(), value.imag(), bits);
      }
    }
  });
}

Shape PositionOfElement(Shape shape, size_t index) {
  for (auto axis = shape.rbegin(); axis != shape.rend(); ++axis) {
    const auto size = static_cast<size_t>(*axis);
    *axis = static_cast<int64_t>(index % size);
    index /= size;
  }
  return shape;
}

absl::Status CheckSameOutput(std::string_view name, const Tensor& given, const Tensor& expected,
                             std::optional<Tolerance> tolerance) {
  if (given == expected) return absl::OkStatus();
  if (given.dtype() != expected.dtype() || given.shape() != expected.shape()) {
    return Error(Reason::kCheckFailed, "output {} is {}, but {} was expected", Quoted(name),
                 TypeText(given), TypeText(expected));
  }
  size_t first = 0;
  size_t differing = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    const bool matches = tolerance ? tolerance->Allows(given, expected, i)
                                   : BytesOfElement(given, i) == BytesOfElement(expected, i);
    if (!matches && differing++ == 0) first = i;
  }
  if (differing == 0) return absl::OkStatus();
  const std::string margin =
      tolerance ? fmt::format(" beyond rtol {} and atol {}", tolerance->rtol, tolerance->atol) : "";
  return Error(Reason::kCheckFailed,
               "output {} has {} at {}, but {} was expected; {} of its {} elements differ{}",
               Quoted(name), TextOfElement(given, first),
               ShapeText(PositionOfElement(given.shape(), first)), TextOfElement(expected, first),
               differing, given.size(), margin);
}

absl::StatusOr<PipelineInputs> InputsOfCheck(Call& call, const Pipeline& pipeline,
                                             const v1::PublishPipelineRequest::Check& check) {
  PipelineInputs inputs(pipeline);
  for (const auto& [name, message] : check.inputs()) {
    ASSIGN_OR_RETURN(Tensor tensor, call.decoder().Decode("input " + Quoted(name), message));
    RETURN_IF_ERROR(inputs.Add(name, std::move(tensor)));
  }
  return inputs;
}

}  // namespace

absl::Status RunLookupsOfCheck(Call& call, const Pipeline& pipeline, Pipeline::Maps maps,
                               const v1::PublishPipelineRequest::Check& check) {
  ASSIGN_OR_RETURN(const PipelineInputs inputs, InputsOfCheck(call, pipeline, check));
  PipelineRun run(pipeline, call.context(), inputs.tensors());
  RETURN_IF_ERROR(run.Start());
  return run.RunLookups(maps, call.backend().remote_steps());
}

absl::Status RunCheck(Call& call, const Pipeline& pipeline, Pipeline::Maps maps,
                      const v1::PublishPipelineRequest::Check& check) {
  const std::span<const Pipeline::Output> declared = pipeline.outputs();
  if (check.outputs().empty()) return InvalidArgument("it has no outputs, and so checks nothing");
  const Tolerance tolerance = {check.rtol(), check.atol()};
  if (!std::isfinite(tolerance.rtol + tolerance.atol) ||
      std::min(tolerance.rtol, tolerance.atol) < 0) {
    return InvalidArgument("rtol is {} and atol is {}, but both need to be finite and 0 or more",
                           tolerance.rtol, tolerance.atol);
  }
  for (const auto& entry : check.outputs()) {
    const auto named = [&](const Pipeline::Output& output) { return output.name == entry.first; };
    if (std::none_of(declared.begin(), declared.end(), named)) {
      return InvalidArgument("the pipeline has no output {}", Quoted(entry.first));
    }
  }
  ASSIGN_OR_RETURN(const PipelineInputs inputs, InputsOfCheck(call, pipeline, check));
  PipelineRun run(pipeline, call.context(), inputs.tensors());
  RETURN_IF_ERROR(run.Start());
  RETURN_IF_ERROR(run.RunLookups(maps, call.backend().remote_steps()));
  ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, run.Finish());
  const std::vector<bool> is_inexact = run.FindInexactOutputs();
  for (size_t i = 0; i < declared.size(); ++i) {
    const std::string& name = declared[i].name;
    const auto message = check.outputs().find(name);
    if (message == check.outputs().end()) continue;
    ASSIGN_OR_RETURN(const Tensor expected,
                     call.decoder().Decode("output " + Quoted(name), message->second));
    RETURN_IF_ERROR(CheckSameOutput(name, outputs[i], expected,
                                    is_inexact[i] ? std::optional(tolerance) : std::nullopt));
  }
  return absl::OkStatus();
}

}  // namespace tensorops::server
