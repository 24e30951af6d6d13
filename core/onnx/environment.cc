#include "core/onnx/environment.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <string_view>

#include "core/base/bytes.h"
#include "core/onnx/run_memory.h"

namespace tensorops::onnx {
namespace {

// Each tensor has this much before it, which holds its size, and at least this much after it, which
// the runtime's kernels may read.
constexpr size_t kTensorAlignment = 64;
constexpr size_t kMostErrorBytes = 500;

// It throws where it fails, as the runtime's own allocator does: kernels do not test for null.
void* AllocateTensor(OrtAllocator*, size_t size) {
  const size_t bytes =
      RoundUp(std::min(size, SIZE_MAX / 2), kTensorAlignment) + 2 * kTensorAlignment;
  if (MemoryMeter* const meter = MemoryMeter::current()) meter->AdmitTensor(bytes);
  void* block = nullptr;
  if (posix_memalign(&block, kTensorAlignment, bytes) != 0) throw std::bad_alloc();
  std::memcpy(block, &bytes, sizeof(bytes));
  return static_cast<char*>(block) + kTensorAlignment;
}

void FreeTensor(OrtAllocator*, void* data) {
  if (data == nullptr) return;
  char* const block = static_cast<char*>(data) - kTensorAlignment;
  size_t bytes = 0;
  std::memcpy(&bytes, block, sizeof(bytes));
  if (MemoryMeter* const meter = MemoryMeter::current()) meter->Release(bytes);
  std::free(block);
}

// Failures come back as errors, and a model must not be able to fill the log.
void DiscardLog(void*, OrtLoggingLevel, const char*, const char*, const char*, const char*) {}

// Removes each "/path/file.cc:12 Type Function(parameters) const", which is of no use to a caller.
void RemoveSourceLocations(std::string& text) {
  for (size_t path = text.find("/onnxruntime/"); path != std::string::npos;
       path = text.find("/onnxruntime/")) {
    const size_t start = text.rfind(' ', path) + 1;
    size_t end = std::min(text.find(' ', path), text.size());
    for (size_t i = end, depth = 0; i < text.size(); ++i) {
      if (text[i] == '(') ++depth;
      if (text[i] != ')' || --depth != 0) continue;
      end = i + 1;
      break;
    }
    if (text.compare(end, 6, " const") == 0) end += 6;
    if (text.compare(end, 6, " [with") == 0) end = std::min(text.find("] ", end), text.size()) + 1;
    text.erase(start, end + 1 - start);
  }
}

}  // namespace

const OrtMemoryInfo* CpuMemory() {
  static const OrtMemoryInfo* const info =
      Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault).release();
  return info;
}

OrtAllocator* TensorAllocator() {
  static OrtAllocator allocator = [] {
    OrtAllocator made = {};
    made.version = ORT_API_VERSION;
    made.Alloc = made.Reserve = AllocateTensor;
    made.Free = FreeTensor;
    made.Info = [](const OrtAllocator*) { return CpuMemory(); };
    return made;
  }();
  return &allocator;
}

const Ort::Env& Environment() {
  // Never destroyed, since a session may outlive any static.
  static const Ort::Env* const environment = [] {
    auto* const made = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "tensorops", DiscardLog, nullptr);
    made->DisableTelemetryEvents().RegisterAllocator(TensorAllocator());
    return made;
  }();
  return *environment;
}

absl::Status StatusOfException(const std::exception& error) {
  std::string text(std::string_view(error.what()).substr(0, 8 * kMostErrorBytes));
  if (text.find("std::bad_alloc") != std::string::npos) {
    return absl::ResourceExhaustedError("the model needs more memory than there is");
  }
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return !absl::ascii_isprint(c); }, ' ');
  RemoveSourceLocations(text);
  absl::RemoveExtraAsciiWhitespace(&text);
  return absl::InvalidArgumentError(text.substr(0, kMostErrorBytes));
}

}  // namespace tensorops::onnx
