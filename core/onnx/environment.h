#pragma once

#include <absl/status/status.h>
#include <onnxruntime_cxx_api.h>

#include <exception>

namespace tensorops::onnx {

// The process's one environment. It has no threads, logs nothing and sends no telemetry, and its
// sessions' tensors come from TensorAllocator.
const Ort::Env& Environment();

// What it allocates is counted by the thread's MemoryMeter.
OrtAllocator* TensorAllocator();

// Describes the CPU's memory.
const OrtMemoryInfo* CpuMemory();

// For what the runtime has thrown: RESOURCE_EXHAUSTED if it ran out of memory, and otherwise
// INVALID_ARGUMENT with a short, printable message.
absl::Status StatusOfException(const std::exception& error);

}  // namespace tensorops::onnx
