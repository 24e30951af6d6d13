#include "core/onnx/model.h"

#include <absl/functional/function_ref.h>
#include <onnxruntime_session_options_config_keys.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/onnx/division_trap.h"
#include "core/onnx/environment.h"
#include "core/onnx/repair.h"
#include "core/onnx/values.h"
#include "core/onnx/watchdog.h"

namespace tensorops::onnx {
namespace {

Ort::SessionOptions SessionOptions() {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1).SetExecutionMode(ORT_SEQUENTIAL);
  // An arena would keep the largest call's memory, and a pattern is kept for each shape ever seen.
  options.DisableCpuMemArena().DisableMemPattern();
  options.AddConfigEntry(kOrtSessionOptionsConfigUseEnvAllocators, "1");
  options.AddConfigEntry(kOrtSessionOptionsConfigLoadModelFormat, "ONNX");
  return options;
}

// The runtime fuses some operators into ones that it has for float alone, whatever their type.
Ort::Session NewSession(std::string_view bytes, Ort::SessionOptions& options) {
  try {
    return {Environment(), bytes.data(), bytes.size(), options};
  } catch (const Ort::Exception& error) {
    if (error.GetOrtErrorCode() != ORT_NOT_IMPLEMENTED) throw;
  }
  options.SetGraphOptimizationLevel(ORT_ENABLE_BASIC);
  return {Environment(), bytes.data(), bytes.size(), options};
}

Port PortOf(std::string name, const Ort::TypeInfo& type) {
  Port port{std::move(name)};
  if (type.GetONNXType() != ONNX_TYPE_TENSOR) return port;
  const Ort::ConstTensorTypeAndShapeInfo tensor = type.GetTensorTypeAndShapeInfo();
  port.dtype = DTypeOfElement(tensor.GetElementType());
  if (!tensor.HasShape()) return port;
  port.shape.emplace();
  for (const int64_t size : tensor.GetShape()) port.shape->push_back(std::max<int64_t>(size, -1));
  return port;
}

// Runs `work`, which may throw, and gives the first cause of its failure.
absl::Status Supervise(const OpContext& context, StopFlag& stop, RunMemory* memory,
                       absl::FunctionRef<void()> work) {
  const DeadlineWatch watch(context, stop);
  const DivisionTrap trap(stop);
  std::optional<MemoryMeter> meter;
  absl::Status status;
  try {
    if (memory != nullptr) meter.emplace(*memory, stop);
    work();
  } catch (const std::exception& error) {
    if (meter) meter->Suspend();
    status = StatusOfException(error);
  }
  if (meter) {
    meter->Suspend();
    RETURN_IF_ERROR(meter->status());
  }
  if (trap.caught()) {
    return InvalidArgument("the model divided an integer by zero, or the lowest integer by -1");
  }
  return !status.ok() && stop.is_set() ? context.WhyAbandoned() : status;
}

}  // namespace

void Model::InitializeRuntime() { Environment(); }

absl::StatusOr<std::unique_ptr<Model>> Model::Load(const OpContext& context,
                                                   std::string_view file) {
  Ort::SessionOptions options = SessionOptions();
  StopFlag stop([&] { options.SetLoadCancellationFlag(true); });
  std::unique_ptr<Model> model;
  RETURN_IF_ERROR(Supervise(context, stop, nullptr, [&] {
    const std::optional<std::string> repaired = RepairModel(file, options);
    const std::string_view bytes = repaired ? *repaired : file;
    model.reset(new Model(NewSession(bytes, options), file.size()));
  }));
  return model;
}

Model::Model(Ort::Session session, size_t file_bytes)
    : session_(std::make_unique<Ort::Session>(std::move(session))), file_bytes_(file_bytes) {
  for (std::string& name : session_->GetInputNames()) {
    inputs_.push_back(PortOf(std::move(name), session_->GetInputTypeInfo(inputs_.size())));
  }
  for (std::string& name : session_->GetOutputNames()) {
    outputs_.push_back(PortOf(std::move(name), session_->GetOutputTypeInfo(outputs_.size())));
  }
}

Model::~Model() = default;

absl::StatusOr<std::vector<Tensor>> Model::Run(OpContext& context, RunMemory& memory,
                                               const Signature& signature,
                                               std::span<const Tensor> inputs) const {
  Ort::RunOptions options;
  StopFlag stop([&] { options.SetTerminate(); });
  std::vector<Ort::Value> results;
  RETURN_IF_ERROR(Supervise(context, stop, &memory, [&] {
    std::vector<Ort::Value> values;
    values.reserve(inputs.size());
    for (const Tensor& input : inputs) values.push_back(ToValue(input));
    results = session_->Run(options, signature.inputs.data(), values.data(), values.size(),
                            signature.outputs.data(), signature.outputs.size());
  }));
  std::vector<Tensor> outputs;
  try {
    for (const Ort::Value& result : results) {
      if (result == nullptr || !result.HasValue()) {
        return InvalidArgument("the model left an output without a value");
      }
      ASSIGN_OR_RETURN(outputs.emplace_back(), FromValue(result, context.budget()));
    }
  } catch (const std::exception& error) {
    return StatusOfException(error);
  }
  return outputs;
}

}  // namespace tensorops::onnx
