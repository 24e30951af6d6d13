#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <future>
#include <new>

#include "core/base/status.h"
#include "server/models/inspect.h"
#include "server/models/trial.h"
#include "server/models/trial_result.h"

namespace tensorops::server {
namespace {

// Limits on time are in processor time, which a busy machine does not use up.
constexpr rlim_t kTrialSeconds = 30;
constexpr size_t kModelBytesPerTrialSecond = 2 * kMiB;
constexpr time_t kWarmUpSeconds = 1;
// Address space that holds no data: threads' stacks, and the allocator's rounding.
constexpr size_t kSpareAddressBytes = 128 * kMiB;
// The number of close_range on every architecture. Older C libraries have no name for it.
constexpr long kCloseRangeCall = 436;

std::atomic<Cancellation*> running_warm_up = nullptr;

// The sizes in /proc/self/status. It is opened at once, while the process may still open files.
class ProcessSizes {
 public:
  size_t Bytes(std::string_view field) const {
    std::array<char, 8192> text = {};
    if (pread(file_.descriptor(), text.data(), text.size() - 1, 0) <= 0) return 0;
    const size_t start = std::string_view(text.data()).find(field);
    if (start == std::string_view::npos) return 0;
    return kKiB * std::strtoull(&text[start + field.size()], nullptr, 10);
  }
  size_t GrowthSince(size_t earlier, std::string_view field) const {
    return std::max(Bytes(field), earlier) - earlier;
  }

 private:
  const MemoryFile file_{open("/proc/self/status", O_RDONLY)};
};

void LowerLimit(int resource, rlim_t value) {
  rlimit limit = {};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(limit.rlim_cur, value);
  setrlimit(resource, &limit);
}

bool WarmUpInTime(const onnx::Model& model, size_t run) {
  // The signal may arrive on another thread, at any time up to the end of the process.
  static std::array<Cancellation, onnx::kWarmUpRuns> cancellations;
  running_warm_up = &cancellations.at(run);
  std::signal(SIGVTALRM, [](int) { running_warm_up.load()->Cancel(); });
  const itimerval timer = {.it_interval = {}, .it_value = {.tv_sec = kWarmUpSeconds, .tv_usec = 0}};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
  OpContext context(nullptr, Budget(kWarmUpBytes), running_warm_up);
  return onnx::WarmUp(context, model, run).ok();
}

absl::StatusOr<TrialReport> TryUnderLimits(size_t most_bytes) {
  MemoryFile input(STDIN_FILENO);
  ASSIGN_OR_RETURN(const std::string_view file, input.Contents());
  onnx::Model::InitializeRuntime();
  const ProcessSizes sizes;
  const size_t resident = sizes.Bytes("VmRSS:");
  const size_t anonymous = sizes.Bytes("RssAnon:");
  const size_t address_limit = sizes.Bytes("VmSize:") + kSpareAddressBytes + most_bytes;
  LowerLimit(RLIMIT_AS, address_limit + kWarmUpBytes);
  LowerLimit(RLIMIT_CPU, kTrialSeconds + file.size() / kModelBytesPerTrialSecond);
  // Whatever InspectModel may miss, a model that needs another file fails here.
  LowerLimit(RLIMIT_NOFILE, 0);

  ASSIGN_OR_RETURN(const ModelTraits traits, InspectModel(file));
  absl::StatusOr<std::unique_ptr<onnx::Model>> model = onnx::Model::Load({}, file);
  RETURN_IF_ERROR(WithContext("ONNX Runtime cannot load it", model.status()));
  TrialReport report{.traits = traits,
                     .peak_bytes = sizes.GrowthSince(resident, "VmHWM:"),
                     .kept_bytes = sizes.GrowthSince(anonymous, "RssAnon:")};
  for (size_t run = 0; run < onnx::kWarmUpRuns; ++run) {
    report.warmed_up.at(run) = WarmUpInTime(**model, run);
  }
  return report;
}

absl::StatusOr<TrialReport> TryOnAThread(size_t most_bytes) {
  try {
    // The main thread's stack can be larger than that of the server's threads.
    return std::async(std::launch::async, TryUnderLimits, most_bytes).get();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the model needs more memory than there is");
  }
}

}  // namespace

int RunTrialCommand(int argc, char** argv) {
  size_t most_bytes = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &most_bytes)) return 2;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A socket that the server closes must not stay open here.
  syscall(kCloseRangeCall, STDERR_FILENO + 1, ~0U, 0);
  // If the machine runs out of memory, the kernel is to kill this process and not the server.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  LowerLimit(RLIMIT_CORE, 0);

  const absl::StatusOr<TrialReport> report = TryOnAThread(most_bytes);
  const TrialResult result{report.status().code(), report.value_or(TrialReport())};
  std::string bytes(reinterpret_cast<const char*>(&result), sizeof(result));
  bytes += MessageOf(report.status());
  // Exit handlers, such as a leak checker's, may need to open files.
  std::_Exit(MemoryFile(STDOUT_FILENO).Append(bytes).ok() ? 0 : 1);
}

}  // namespace tensorops::server
