#include "client/cpp/address.h"

#include <absl/strings/match.h>
#include <arpa/inet.h>

#include <cstdlib>
#include <string>

namespace tensorops::client_internal {

bool IsLocalAddress(std::string_view address) {
  if (address.starts_with("unix:")) return true;
  const std::string host(address.substr(0, address.rfind(':')));
  // A connection to the wildcard address of either family goes to loopback.
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24 == 127 || v4.s_addr == INADDR_ANY;
  }
  if (in6_addr v6{}; host.starts_with('[') && host.ends_with(']') &&
                     inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &v6) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6) ||
           (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == 127);
  }
  return absl::EqualsIgnoreCase(host, "localhost");
}

std::string_view ProxyVariableFor(std::string_view address) {
  if (IsLocalAddress(address)) return {};
  // gRPC takes the first that is set, and an empty one means no proxy.
  for (const char* const name : {"grpc_proxy", "https_proxy", "http_proxy"}) {
    if (const char* const value = std::getenv(name)) return *value == '\0' ? "" : name;
  }
  return {};
}

}  // namespace tensorops::client_internal
