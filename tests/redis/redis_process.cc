#include "tests/redis/redis_process.h"

#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <memory>
#include <random>
#include <set>
#include <thread>

namespace tensorops {
namespace {

// Below the ports that the kernel hands out, even with the 10,000 that a cluster adds for its own
// traffic, so that no connection takes a node's port while it restarts.
uint16_t DrawPort() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint16_t>(11'000, 20'999)(entropy);
}

pid_t Spawn(const std::vector<std::string>& arguments, const std::string& log_file) {
  std::vector<char*> argv(arguments.size() + 1);
  std::transform(arguments.begin(), arguments.end(), argv.begin(),
                 [](const std::string& argument) { return const_cast<char*>(argument.c_str()); });
  const int log = open(log_file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    execvp(argv[0], argv.data());
    // Debian's redis-tools has the server under this name, and it goes by its first argument.
    if (arguments.front() == "redis-server") execvp("redis-check-rdb", argv.data());
    _exit(127);
  }
  close(log);
  if (pid < 0) throw std::runtime_error("cannot start " + arguments.front());
  return pid;
}

void ManageCluster(std::vector<std::string> arguments) {
  const TempDir directory;
  arguments.insert(arguments.begin(), {"redis-cli", "--cluster-yes", "--cluster"});
  int status = 0;
  waitpid(Spawn(arguments, directory / "log"), &status, 0);
  if (status != 0) throw std::runtime_error("redis-cli failed:\n" + ReadFile(directory / "log"));
}

void Flatten(const redisReply& reply, std::vector<std::string>& parts) {
  if (reply.type == REDIS_REPLY_ERROR) throw std::runtime_error(reply.str);
  if (reply.type == REDIS_REPLY_ARRAY) {
    for (size_t i = 0; i < reply.elements; ++i) Flatten(*reply.element[i], parts);
  } else if (reply.type == REDIS_REPLY_INTEGER) {
    parts.push_back(std::to_string(reply.integer));
  } else {
    parts.emplace_back(std::string_view(reply.str, reply.len));
  }
}

bool IsPrimary(const RedisProcess& node) { return node.Ask({"ROLE"}) == "master"; }

}  // namespace

void Await(const std::string& what, const std::function<bool()>& condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) throw std::runtime_error("no sign of " + what);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

RedisProcess::RedisProcess(std::vector<std::string> flags) : flags_(std::move(flags)) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    port_ = DrawPort();
    if (Start()) return;
  }
  throw std::runtime_error("cannot run redis-server:\n" + ReadFile(directory_ / "log"));
}

bool RedisProcess::Start() {
  std::vector<std::string> arguments = {"redis-server",
                                        "--bind",
                                        "127.0.0.1",
                                        "--port",
                                        std::to_string(port_),
                                        "--dir",
                                        directory_.path(),
                                        "--save",
                                        "",
                                        "--repl-diskless-sync-delay",
                                        "0"};
  arguments.insert(arguments.end(), flags_.begin(), flags_.end());
  pid_ = Spawn(arguments, directory_ / "log");
  Await("Redis starting", [&] {
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) pid_ = -1;
    return !running() || ReadFile(directory_ / "log").find("Ready to accept") != std::string::npos;
  });
  return running();
}

void RedisProcess::Signal(int signal) const {
  if (running()) kill(pid_, signal);
}

void RedisProcess::Kill() {
  Signal(SIGKILL);
  if (running()) waitpid(pid_, nullptr, 0);
  pid_ = -1;
}

void RedisProcess::Restart() {
  Kill();
  if (!Start()) throw std::runtime_error("cannot restart Redis:\n" + ReadFile(directory_ / "log"));
}

std::vector<std::string> RedisProcess::AskAll(const std::vector<std::string>& command) const {
  const std::unique_ptr<redisContext, decltype(&redisFree)> redis(redisConnect("127.0.0.1", port_),
                                                                  redisFree);
  std::vector<const char*> arguments;
  std::vector<size_t> sizes;
  for (const std::string& argument : command) {
    arguments.push_back(argument.data());
    sizes.push_back(argument.size());
  }
  const std::unique_ptr<void, decltype(&freeReplyObject)> reply(
      redisCommandArgv(redis.get(), static_cast<int>(sizes.size()), arguments.data(), sizes.data()),
      freeReplyObject);
  if (reply == nullptr) throw std::runtime_error(redis->errstr);
  std::vector<std::string> parts;
  Flatten(*static_cast<const redisReply*>(reply.get()), parts);
  return parts;
}

void RedisProcess::AwaitReplica() const {
  Await("a replica in service", [&] {
    Ask({"PUBLISH", "any", "write"});
    // The role and its offset, and then the replica's host, port and offset.
    const std::vector<std::string> role = AskAll({"ROLE"});
    return role.size() > 4 && role[4] != "0";
  });
}

std::vector<std::string> ReplicaOf(const RedisProcess& primary) {
  return {"--replicaof", "127.0.0.1", std::to_string(primary.port())};
}

std::vector<std::string> LoadingForEver(const RedisProcess& primary) {
  std::vector<std::string> flags = ReplicaOf(primary);
  flags.insert(flags.end(), {"--key-load-delay", "600000000"});
  return flags;
}

RedisCluster::RedisCluster(size_t replicas_each) {
  std::vector<std::string> arguments = {"create"};
  for (size_t i = 0; i < 3 * (1 + replicas_each); ++i) {
    arguments.push_back(nodes_
                            .emplace_back(std::vector<std::string>{
                                "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"})
                            .address());
  }
  arguments.insert(arguments.end(), {"--cluster-replicas", std::to_string(replicas_each)});
  ManageCluster(arguments);
  AwaitCalm();
}

RedisProcess& RedisCluster::PrimaryOf(const std::string& key) {
  const RedisProcess& witness =
      *std::find_if(nodes_.begin(), nodes_.end(), std::mem_fn(&RedisProcess::running));
  std::string owner = witness.address();
  try {
    witness.Ask({"EXISTS", key});
  } catch (const std::runtime_error& error) {
    const std::string_view text = error.what();
    if (!text.starts_with("MOVED ")) throw;
    owner = text.substr(text.rfind(' ') + 1);
  }
  return *std::find_if(nodes_.begin(), nodes_.end(),
                       [&](const RedisProcess& node) { return node.address() == owner; });
}

size_t RedisCluster::CountKeys() const {
  size_t keys = 0;
  for (const RedisProcess& node : nodes_) {
    if (node.running() && IsPrimary(node)) keys += std::stoul(node.Ask({"DBSIZE"}));
  }
  return keys;
}

void RedisCluster::Reshard(const RedisProcess& from, const RedisProcess& to, size_t slots) const {
  ManageCluster({"reshard", from.address(), "--cluster-from", from.Ask({"CLUSTER", "MYID"}),
                 "--cluster-to", to.Ask({"CLUSTER", "MYID"}), "--cluster-slots",
                 std::to_string(slots)});
}

void RedisCluster::AwaitCalm() const {
  Await("a calm cluster", [&] {
    std::set<std::multiset<std::string>> views;
    for (const RedisProcess& node : nodes_) {
      if (!node.running()) continue;
      if (!node.Says({"CLUSTER", "INFO"}, "cluster_state:ok") ||
          node.Says({"INFO", "replication"}, "master_link_status:down")) {
        return false;
      }
      const std::vector<std::string> slots = node.AskAll({"CLUSTER", "SLOTS"});
      views.emplace(slots.begin(), slots.end());
    }
    return views.size() == 1;
  });
}

}  // namespace tensorops
