#include "core/maps/redis/address.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <algorithm>

#include "core/base/status.h"

namespace tensorops::redis {

std::optional<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == std::string_view::npos ||
      !absl::SimpleAtoi(std::string(text.substr(colon + 1)), &port) || port == 0 || port > 65535) {
    return std::nullopt;
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || c == '.' || c == '-' || c == '_' ||
           c == ':';
  };
  if (!std::all_of(host.begin(), host.end(), allowed)) return std::nullopt;
  return Address{std::string(host), static_cast<uint16_t>(port)};
}

absl::StatusOr<Address> Address::FromUrl(std::string_view url) {
  constexpr std::string_view kScheme = "redis://";
  if (url.find_first_of("@?") != std::string_view::npos) {
    return InvalidArgument(
        "a Redis address takes no user, password or options; give the password in "
        "--redis-password-file or TENSOROPS_REDIS_PASSWORD");
  }
  if (url.starts_with(kScheme)) {
    std::string rest(url.substr(kScheme.size()));
    // Both mean the default database, which is the only one that a cluster has.
    for (const std::string_view path : {"/", "/0"}) {
      if (rest.ends_with(path)) rest.resize(rest.size() - path.size());
    }
    if (rest.find(':') == std::string::npos || rest.ends_with(']')) {
      rest += fmt::format(":{}", Address().port);
    }
    const std::optional<Address> address = Parse(rest);
    if (address && !address->host.empty() &&
        (rest.starts_with('[') || address->host.find(':') == std::string::npos)) {
      return *address;
    }
  }
  return InvalidArgument(
      "a Redis address needs to be redis://HOST:PORT, such as redis://127.0.0.1:6379, with no TLS "
      "and no database but 0");
}

std::string Address::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

}  // namespace tensorops::redis
