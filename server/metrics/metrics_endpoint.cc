#include "server/metrics/metrics_endpoint.h"

#include <civetweb.h>

#include <array>
#include <chrono>
#include <future>

#include "core/base/status.h"
#include "server/config/address.h"

namespace tensorops::server {
namespace {

// Takes every request, so that CivetWeb's own handling of files and scripts is never reached.
int Respond(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  if (request.local_uri == nullptr || std::string_view(request.local_uri) != "/metrics") {
    mg_send_http_error(connection, 404, "The metrics are at /metrics.");
    return 404;
  }
  const std::string body = static_cast<const Metrics*>(request.user_data)->Render();
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8",
                  static_cast<long long>(body.size()));
  if (std::string_view(request.request_method) != "HEAD") {
    mg_write(connection, body.data(), body.size());
  }
  return 200;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(const std::string& address,
                                                                        const Metrics& metrics) {
  ASSIGN_OR_RETURN(const std::string host, HostOf("--metrics-listen", address));
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "4",
                                        "request_timeout_ms", "5000",          nullptr};
  mg_callbacks callbacks{};
  callbacks.begin_request = Respond;
  mg_context* const context = mg_start(&callbacks, const_cast<Metrics*>(&metrics), options.data());
  if (context == nullptr) {
    return Error(absl::StatusCode::kUnavailable,
                 "cannot serve metrics on {}: the port is in use, or the address is not this "
                 "machine's; choose another with --metrics-listen",
                 address);
  }
  mg_server_port port{};
  mg_get_server_ports(context, 1, &port);
  return std::unique_ptr<MetricsEndpoint>(
      new MetricsEndpoint(context, fmt::format("{}:{}", host, port.port)));
}

// CivetWeb would notice that it is to stop only after two seconds, unless a connection wakes it.
MetricsEndpoint::~MetricsEndpoint() {
  const size_t colon = address_.rfind(':');
  const std::string host = WithoutBrackets(address_.substr(0, colon));
  const int port = std::stoi(address_.substr(colon + 1));
  const std::future<void> stopped = std::async(std::launch::async, mg_stop, context_);
  while (stopped.wait_for(std::chrono::milliseconds(10)) == std::future_status::timeout) {
    std::array<char, 256> error{};
    mg_close_connection(
        mg_connect_client(host.c_str(), port, /*use_ssl=*/0, error.data(), error.size()));
  }
}

}  // namespace tensorops::server
