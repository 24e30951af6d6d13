#include "client/cli/parquet.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <map>

#include "client/formats/foreign.h"
#include "client/io/file.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// A null-terminated array for exec. The pointers refer to `strings`.
std::vector<char*> PointersTo(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

// -P keeps the working directory, where the data may have come from anyone, off the import path.
std::vector<std::string> PythonCommand(const std::vector<std::string>& arguments) {
  const char* const chosen = std::getenv("TENSOROPS_PYTHON");
  std::vector<std::string> command = {chosen != nullptr && *chosen != '\0' ? chosen : "python3",
                                      "-P"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

bool HasPackages() {
  std::vector<std::string> command =
      PythonCommand({"-c",
                     "from importlib.util import find_spec\n"
                     "raise SystemExit(not (find_spec('tensorops') and find_spec('pyarrow')))"});
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int error = posix_spawnp(&child, command[0].c_str(), &actions, nullptr,
                                 PointersTo(command).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  return error == 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

absl::StatusOr<std::vector<std::string>> EnvironmentFor(const ConnectionOptions& connection) {
  ASSIGN_OR_RETURN(const ClientOptions options, connection.Resolve());
  // An empty value leaves the variable out.
  const std::map<std::string_view, std::string> settings = {
      // NumPy's idle threads would spin through a good part of the load.
      {"OPENBLAS_NUM_THREADS", "1"},
      {"TENSOROPS_ADDRESS", fmt::format("{}", fmt::join(options.addresses, ","))},
      {"TENSOROPS_TIMEOUT", fmt::format("{}s", absl::ToDoubleSeconds(options.timeout))},
      {"TENSOROPS_TOKEN", options.token},
      {"TENSOROPS_ALLOW_PLAINTEXT_TOKENS", options.allow_plaintext_tokens ? "1" : ""},
      {"TENSOROPS_TLS", connection.uses_tls() ? "1" : ""},
      {"TENSOROPS_CA_CERT", connection.ca_cert.text},
      {"TENSOROPS_CLIENT_CERT", connection.client_cert.text},
      {"TENSOROPS_CLIENT_KEY", connection.client_key.text},
      {"TENSOROPS_SERVER_NAME", connection.server_name.text}};
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!settings.contains(text.substr(0, text.find('=')))) environment.emplace_back(text);
  }
  for (const auto& [name, value] : settings) {
    if (!value.empty()) environment.push_back(fmt::format("{}={}", name, value));
  }
  return environment;
}

}  // namespace

bool IsParquetPath(const std::string& path) {
  std::error_code error;
  if (path == "-") return false;
  // Peeking at a pipe would consume its bytes.
  if (!std::filesystem::is_regular_file(path, error))
    return std::filesystem::is_directory(path, error);
  absl::StatusOr<Input> input = Input::Open(path);
  return input.ok() && StartsAsParquet(input->Peek(kKiB).value_or(""));
}

absl::Status HandOverToPython(const ConnectionOptions& connection,
                              const std::vector<std::string>& arguments) {
  std::vector<std::string> command = PythonCommand({"-m", "tensorops"});
  if (!HasPackages()) {
    return InvalidArgument(
        "Parquet needs Python 3.11 or later with the packages tensorops and pyarrow, and {0} is "
        "not that; run `{0} -m pip install ./client/python pyarrow` in a checkout, or name "
        "another in TENSOROPS_PYTHON",
        command[0]);
  }
  command.insert(command.end(), arguments.begin(), arguments.end());
  ASSIGN_OR_RETURN(std::vector<std::string> environment, EnvironmentFor(connection));
  execvpe(command[0].c_str(), PointersTo(command).data(), PointersTo(environment).data());
  return FileError("run", command[0]);
}

}  // namespace tensorops::cli
