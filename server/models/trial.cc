#include "server/models/trial.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "core/base/status.h"
#include "server/models/trial_result.h"

namespace tensorops::server {
namespace {

constexpr std::chrono::milliseconds kTrialPollInterval(5);

absl::StatusOr<pid_t> SpawnTrial(const MemoryFile& input, const MemoryFile& output,
                                 size_t most_bytes) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);

  std::array<std::string, 3> words = {"tensorops-server", std::string(kTrialCommand),
                                      std::to_string(most_bytes)};
  const std::array<char*, 4> arguments = {words[0].data(), words[1].data(), words[2].data()};
  // The child measures the model by its resident memory, so what it frees must leave at once.
  std::string allocator = "MALLOC_CONF=background_thread:false,dirty_decay_ms:0,retain:false";
  std::vector<char*> variables = {allocator.data()};
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);

  pid_t child = 0;
  const int error =
      posix_spawn(&child, "/proc/self/exe", &actions, nullptr, arguments.data(), variables.data());
  if (error == 0) return child;
  return Error(Reason::kOverloaded, "cannot start the process that tries it: {}",
               std::generic_category().message(error));
}

// Gives the status as waitpid does. Either way the child is gone.
absl::StatusOr<int> AwaitTrial(const OpContext& context, pid_t child) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (!context.CheckWanted().ok()) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      return context.WhyAbandoned();
    }
    std::this_thread::sleep_for(kTrialPollInterval);
  }
  return status;
}

absl::Status DescribeTrialDeath(int status) {
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (signal == SIGXCPU) return InvalidArgument("it takes too long to load or to run");
  if (signal == SIGKILL) {
    return absl::UnavailableError("the process that tried it was killed, perhaps for its memory");
  }
  return InvalidArgument("it crashed ONNX Runtime in a trial, with {} {}",
                         signal != 0 ? "signal" : "exit status",
                         signal != 0 ? signal : WEXITSTATUS(status));
}

}  // namespace

absl::StatusOr<TrialReport> TryModel(const OpContext& context, const MemoryFile& file,
                                     size_t most_bytes) {
  ASSIGN_OR_RETURN(MemoryFile output, MemoryFile::Create());
  ASSIGN_OR_RETURN(const pid_t child, SpawnTrial(file, output, most_bytes));
  ASSIGN_OR_RETURN(const int status, AwaitTrial(context, child));
  ASSIGN_OR_RETURN(const std::string_view written, output.Contents());
  TrialResult result;
  if (status != 0 || written.size() < sizeof(result)) return DescribeTrialDeath(status);
  std::memcpy(&result, written.data(), sizeof(result));
  RETURN_IF_ERROR(absl::Status(result.code, written.substr(sizeof(result))));
  return result.report;
}

}  // namespace tensorops::server
