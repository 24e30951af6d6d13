#include <absl/cleanup/cleanup.h>
#include <jemalloc/jemalloc.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>

#include "core/base/memory.h"
#include "core/cpu/target.h"
#include "core/maps/sweeper.h"
#include "server/config/address.h"
#include "server/flags.h"
#include "server/heap.h"
#include "server/http/http_server.h"
#include "server/logging.h"
#include "server/metrics/metrics_endpoint.h"
#include "server/models/trial.h"
#include "server/open_device.h"
#include "server/open_store.h"
#include "server/salvage_command.h"
#include "server/services/services.h"
#include "server/signals.h"
#include "server/transport/rpc_server.h"
#include "wire/grpc_bridge.h"
#include "wire/http/connection.h"

namespace tensorops::server {
namespace {

// Loads on another thread, so that a signal can end a long start-up. That gives CANCELLED.
absl::StatusOr<std::unique_ptr<MapStore>> LoadStore(ClaimedStore store, Signals& signals) {
  Cancellation cancellation;
  auto loading = std::async(std::launch::async, [&] { return store.Open(cancellation); });
  while (loading.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (signals.AwaitStop(Seconds(0)) != 0) cancellation.Cancel();
  }
  absl::StatusOr<std::unique_ptr<MapStore>> loaded = loading.get();
  RETURN_IF_ERROR(cancellation.Check());
  return loaded;
}

// CANCELLED if a signal comes first.
absl::Status AwaitModels(const ModelLoader& loader, Signals& signals) {
  while (loader.busy()) {
    if (signals.AwaitStop(Seconds(0.01)) != 0) return absl::CancelledError();
  }
  return absl::OkStatus();
}

// Whoever waits for the file never sees half of it.
absl::Status WriteAddressFile(const std::string& path, const std::string& text, mode_t mode) {
  if (path.empty()) return absl::OkStatus();
  const std::string partial = path + ".partial";
  if (std::ofstream(partial) << text << std::flush) {
    chmod(partial.c_str(), mode);  // Some file systems have no modes.
    if (std::rename(partial.c_str(), path.c_str()) == 0) return absl::OkStatus();
  }
  return InvalidArgument("cannot write --address-file {}", path);
}

absl::Status LoadPipelines(Backend& backend) {
  const Config& config = backend.config;
  if (config.pipelines.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(backend.pipelines.LoadFiles(config.pipelines, config.max_message_bytes,
                                              backend.store().value_or(nullptr)));
  spdlog::info("loaded {} pipelines from {}", backend.pipelines.files()->records.size(),
               config.pipelines);
  return absl::OkStatus();
}

// Does what is due once a second, and gives the signal that ended it.
int RunUntilStopped(Signals& signals, AccessControl& access, Tls& tls, Executor& executor) {
  constexpr int kIdleSecondsBeforeTrim = 2;
  MapStore& store = **executor.backend().store();
  bool is_trim_due = true;
  for (int idle_seconds = 0;;) {
    const int signal = signals.AwaitStopOrHangup(Seconds(1));
    if (signal != 0) return signal;
    if (signals.TakeHangup()) {
      const absl::Status loaded = LoadPipelines(executor.backend());
      if (!loaded.ok()) spdlog::error("keeping the running pipelines: {}", MessageOf(loaded));
    }
    store.ExpireStaged();
    executor.backend().pipelines.Review(store);
    access.Reload();
    tls.Reload();
    idle_seconds =
        executor.admission().TakeIdle() ? std::min(idle_seconds, kIdleSecondsBeforeTrim) + 1 : 0;
    if (idle_seconds == kIdleSecondsBeforeTrim) ReleaseCachedBuffers();
    if (std::exchange(is_trim_due, !is_trim_due)) TrimHeap();
  }
}

// Gives the exit status, unless it cannot start.
absl::StatusOr<int> Run(const Config& config, Signals& signals) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AccessControl> access, AccessControl::Create(config));
  RETURN_IF_ERROR(CheckListenAddresses(config));
  ASSIGN_OR_RETURN(const std::unique_ptr<Tls> tls, Tls::Create(config.tls));
  Backend backend(config);
  RETURN_IF_ERROR(LoadPipelines(backend));
  ASSIGN_OR_RETURN(backend.device, OpenDevice(config, backend.compute));
  Metrics metrics(backend);
  Executor executor(backend, AllMethods(), *access, metrics);
  ASSIGN_OR_RETURN(ClaimedStore claimed, ClaimedStore::Claim(config));
  std::unique_ptr<MetricsEndpoint> endpoint;
  if (config.metrics_listen != "off") {
    ASSIGN_OR_RETURN(endpoint, MetricsEndpoint::Start(config.metrics_listen, metrics));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<RpcServer> server, RpcServer::Start(executor, *tls));
  std::unique_ptr<HttpServer> http_server;
  if (config.serves_http()) {
    ASSIGN_OR_RETURN(http_server, HttpServer::Start(executor, *tls));
  }
  // However this function ends, health watches must end before the server waits for its calls.
  absl::Cleanup close = [&] { backend.phase = Backend::Phase::kClosing; };

  // RocksDB takes no mode for its files. The socket file, made above, follows the user's mask.
  const mode_t user_mask = umask(S_IRWXG | S_IRWXO);
  ASSIGN_OR_RETURN(std::unique_ptr<MapStore> store, LoadStore(std::move(claimed), signals));
  const std::string maps = DescribeStore(config, *store);
  backend.pipelines.Review(*store);
  backend.SetStore(std::move(store));
  RETURN_IF_ERROR(AwaitModels(backend.pipelines.model_loader(), signals));
  auto sweeper = std::make_unique<Sweeper>(**backend.store());
  backend.phase = Backend::Phase::kServing;
  const std::string metrics_address = endpoint ? endpoint->address() : "off";
  std::string addresses = fmt::format("grpc {}\nmetrics {}\n", server->address(), metrics_address);
  if (http_server) addresses += fmt::format("http {}\n", http_server->address());
  spdlog::info("tensorops {} serves on {}, {}metrics on {}; {} threads, {}; {}", TENSOROPS_VERSION,
               server->address(), http_server ? "HTTP on " + http_server->address() + ", " : "",
               metrics_address, config.threads, cpu::SimdTargetName(), maps);
  RETURN_IF_ERROR(WriteAddressFile(config.address_file, addresses, 0666 & ~user_mask));

  const int signal = RunUntilStopped(signals, *access, *tls, executor);
  backend.phase = Backend::Phase::kDraining;
  // Ctrl-C comes from a person, for whom no balancer has to be given time.
  if (signal == SIGTERM) {
    spdlog::info("unready; serving for {} s more", config.drain_delay.count());
    signals.AwaitStop(config.drain_delay);
  }
  spdlog::info("finishing the calls in flight");
  std::move(close).Invoke();
  if (http_server) http_server->BeginClosing();
  server.reset();
  http_server.reset();
  sweeper.reset();
  backend.pipelines.model_loader().Stop();
  const absl::Status closed = (*backend.store())->Close();
  if (!closed.ok()) spdlog::error("cannot close the store: {}", MessageOf(closed));
  signals.set_exit_status(closed.ok() ? 0 : 1);
  return closed.ok() ? 0 : 1;
}

}  // namespace
}  // namespace tensorops::server

int main(int argc, char** argv) {
  namespace server = tensorops::server;
  if (argc > 1 && argv[1] == std::string_view("salvage"))
    return server::RunSalvage(argc - 1, argv + 1);
  if (argc > 1 && argv[1] == server::kTrialCommand)
    return server::RunTrialCommand(argc - 1, argv + 1);
  tensorops::wire::TuneProcessForGrpc();
  setenv("SSL_CERT_FILE", tensorops::http::kSystemAuthoritiesFile, /*replace=*/0);
  setenv("SSL_CERT_DIR", "/etc/ssl/certs", /*replace=*/0);
  const std::variant<server::Config, int> flags = server::ParseFlags(argc, argv);
  if (const int* exit_status = std::get_if<int>(&flags)) return *exit_status;
  const auto& config = std::get<server::Config>(flags);
  server::Signals signals(config);
  server::ConfigureLogging(config);

  const absl::StatusOr<int> exit_status = server::Run(config, signals);
  if (exit_status.ok() || absl::IsCancelled(exit_status.status())) {
    spdlog::info("stopped");
    return exit_status.value_or(0);
  }
  spdlog::error("cannot start: {}", tensorops::MessageOf(exit_status.status()));
  return 1;
}
