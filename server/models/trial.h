#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <string_view>

#include "core/onnx/run.h"
#include "server/models/inspect.h"
#include "server/models/model_file.h"

// A damaged model can crash ONNX Runtime, or take any amount of memory or time. So each is first
// loaded and warmed up in a child process, which runs the server's own program under limits.
namespace tensorops::server {

// The program's first argument in such a child.
constexpr std::string_view kTrialCommand = "try-model";
// What a warm-up run may allocate.
constexpr size_t kWarmUpBytes = 256 * kMiB;

struct TrialReport {
  ModelTraits traits = {};
  // Of the child's memory: the most while it loaded, and what the loaded model kept.
  size_t peak_bytes = 0;
  size_t kept_bytes = 0;
  // Which warm-up runs ended well, and so are safe to repeat.
  std::array<bool, onnx::kWarmUpRuns> warmed_up = {};
};

// Waits for a child, which has this thread's priority and may allocate `most_bytes`.
// INVALID_ARGUMENT if the model is refused, crashes or takes too long; RESOURCE_EXHAUSTED if it
// needs more memory; UNAVAILABLE if the fault may be the machine's.
absl::StatusOr<TrialReport> TryModel(const OpContext& context, const MemoryFile& file,
                                     size_t most_bytes);

// The child's main(), from its command on. It reads the model from standard input.
int RunTrialCommand(int argc, char** argv);

}  // namespace tensorops::server
