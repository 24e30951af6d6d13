#include "server/config/address.h"

#include <absl/strings/numbers.h>
#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

constexpr std::string_view kUnixPrefix = "unix:";

// True only if the host resolves, and to nothing but loopback addresses.
bool IsLoopbackHost(const std::string& host) {
  addrinfo* results = nullptr;
  if (getaddrinfo(WithoutBrackets(host).c_str(), nullptr, nullptr, &results) != 0) return false;
  bool loopback = true;
  for (const addrinfo* result = results; result != nullptr; result = result->ai_next) {
    loopback &= IsLoopback(*result->ai_addr);
  }
  freeaddrinfo(results);
  return loopback;
}

bool HasListener(std::string_view path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool connected = connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  close(probe);
  return connected;
}

}  // namespace

bool IsLoopback(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }
  return address.sa_family == AF_INET &&
         ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 == 127;
}

bool IsUnixAddress(std::string_view address) { return address.starts_with(kUnixPrefix); }

std::string_view UnixPathOf(std::string_view address) { return address.substr(kUnixPrefix.size()); }

std::string WithoutBrackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

absl::StatusOr<std::string> HostOf(std::string_view flag, std::string_view address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == 0 || colon == std::string_view::npos ||
      !absl::SimpleAtoi(std::string(address.substr(colon + 1)), &port) || port > 65535) {
    return InvalidArgument("{} is {}, but needs to be HOST:PORT, such as 127.0.0.1:8000", flag,
                           Quoted(address));
  }
  return std::string(address.substr(0, colon));
}

static absl::Status CheckListenAddress(const Config& config, std::string_view flag,
                                       const std::string& address) {
  if (IsUnixAddress(address)) {
    if (!HasListener(UnixPathOf(address))) return absl::OkStatus();
    return Error(absl::StatusCode::kUnavailable, "another server listens on {}", address);
  }
  ASSIGN_OR_RETURN(const std::string host, HostOf(flag, address));
  if (IsLoopbackHost(host)) return absl::OkStatus();
  if (config.tokens.empty() && config.tls.client_ca.empty() && !config.allow_anonymous) {
    return InvalidArgument(
        "{} {} would let anyone who can reach it use the server; give --tokens or "
        "--tls-client-ca, or else --allow-anonymous",
        flag, address);
  }
  if (!config.tokens.empty() && config.tls.certificate.empty() && !config.allow_plaintext_tokens) {
    return InvalidArgument(
        "{} {} would have tokens cross the network unencrypted; give --tls-cert and "
        "--tls-key, or --allow-plaintext-tokens if a service mesh or a proxy encrypts",
        flag, address);
  }
  return absl::OkStatus();
}

absl::Status CheckListenAddresses(const Config& config) {
  RETURN_IF_ERROR(CheckListenAddress(config, "--listen", config.listen));
  if (!config.serves_http()) return absl::OkStatus();
  if (IsUnixAddress(config.listen) && config.http_listen == config.listen) {
    return InvalidArgument("--http-listen needs another socket than --listen");
  }
  return CheckListenAddress(config, "--http-listen", config.http_listen);
}

}  // namespace tensorops::server
