#include "tests/support/server_process.h"

#include <civetweb.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>
#include <thread>

namespace tensorops {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

// What follows `start` at the beginning of a line.
std::optional<double> NumberAfter(const std::string& text, const std::string& start) {
  const size_t found = text.find("\n" + start);
  if (found == std::string::npos) return std::nullopt;
  return std::stod(text.substr(found + 1 + start.size(), 40));
}

}  // namespace

bool Eventually(const std::function<bool()>& condition, std::chrono::seconds limit) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

ServerProcess::ServerProcess(const std::vector<std::string>& flags,
                             const std::vector<std::string>& environment, size_t descriptors) {
  const std::string address_file = directory_ / "addresses";
  const std::string log_file = directory_ / "log";
  std::vector<std::string> arguments = {
      TENSOROPS_SERVER_BINARY, "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0",
      "--store=memory",        "--drain-delay=0",      "--address-file=" + address_file};
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  std::vector<std::string> variables = environment;
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(variables);

  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot start the server");
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int log = open(log_file.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (const rlimit limit = {descriptors, descriptors}; descriptors != 0) {
      setrlimit(RLIMIT_NOFILE, &limit);
    }
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  Eventually([&] { return std::filesystem::exists(address_file) || !running(); });
  std::string label;
  std::istringstream(ReadFile(address_file)) >> label >> address_ >> label >> metrics_address_;
}

ServerProcess::~ServerProcess() {
  Signal(SIGKILL);
  if (!exit_status_) waitpid(pid_, nullptr, 0);
}

const std::string& ServerProcess::address() const {
  if (address_.empty()) throw std::runtime_error("the server did not start:\n" + log());
  return address_;
}

void ServerProcess::Signal(int signal) const {
  if (!exit_status_) kill(pid_, signal);
}

bool ServerProcess::running() {
  if (int status = 0; !exit_status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return !exit_status_;
}

int ServerProcess::AwaitExit() {
  if (!Eventually([&] { return !running(); })) {
    throw std::runtime_error("the server did not exit:\n" + log());
  }
  return *exit_status_;
}

std::string ServerProcess::Scrape() const {
  const int port = std::stoi(metrics_address_.substr(metrics_address_.rfind(':') + 1));
  std::array<char, 16384> buffer{};
  mg_connection* const connection = mg_download("127.0.0.1", port, 0, buffer.data(), buffer.size(),
                                                "%s", "GET /metrics HTTP/1.0\r\n\r\n");
  if (connection == nullptr) throw std::runtime_error(buffer.data());
  std::string text;
  for (int count = 0; (count = mg_read(connection, buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  mg_close_connection(connection);
  return text;
}

std::optional<double> ServerProcess::Metric(const std::string& series) const {
  return NumberAfter(Scrape(), series + " ");
}

size_t ServerProcess::MemoryBytes(const std::string& name) const {
  const std::string status = ReadFile("/proc/" + std::to_string(pid_) + "/status");
  return static_cast<size_t>(NumberAfter(status, name + ":").value()) * 1024;
}

}  // namespace tensorops
