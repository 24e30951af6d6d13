#include "core/redis/address.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

std::optional<std::string> PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<uint8_t>(text[i]);
    if (byte == '%') {
      if (text.size() - i < 3) return std::nullopt;
      const char* const digits = text.data() + i + 1;
      if (std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return std::nullopt;
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

std::optional<Address> AddressInUrl(std::string text) {
  // Both mean the default database, which is the only one that a cluster has.
  for (const std::string_view path : {"/", "/0"}) {
    if (text.ends_with(path)) text.resize(text.size() - path.size());
  }
  if (text.find(':') == std::string::npos || text.ends_with(']')) {
    text += fmt::format(":{}", Address().port);
  }
  std::optional<Address> address = Address::Parse(text);
  if (!address || address->host.empty()) return std::nullopt;
  if (!text.starts_with('[') && address->host.find(':') != std::string::npos) return std::nullopt;
  return address;
}

}  // namespace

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

std::string Address::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

bool IsIpAddress(const std::string& host) {
  in6_addr bytes{};
  return inet_pton(AF_INET, host.c_str(), &bytes) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &bytes) == 1;
}

bool IsLoopback(std::string_view ip) {
  return ip.starts_with("127.") || ip.starts_with("::ffff:127.") || ip == "::1";
}

absl::StatusOr<Url> Url::Parse(std::string_view text) {
  const bool tls = text.starts_with("rediss://");
  const bool has_scheme = tls || text.starts_with("redis://");
  if (has_scheme) text.remove_prefix(text.find('/') + 2);
  const size_t at = text.rfind('@');
  const std::string_view encoded_user = at == std::string_view::npos ? "" : text.substr(0, at);
  if (encoded_user.find(':') != std::string_view::npos ||
      text.find('?') != std::string_view::npos) {
    return InvalidArgument(
        "a Redis address takes no password or options; give the password in "
        "--redis-password-file or TENSOROPS_REDIS_PASSWORD");
  }
  std::optional<std::string> user = PercentDecoded(encoded_user);
  if (!user) return InvalidArgument("a % in a Redis user needs two hex digits, as in %25");
  if (at != std::string_view::npos) text.remove_prefix(at + 1);
  std::optional<Address> address = AddressInUrl(std::string(text));
  if (!has_scheme || !address) {
    return InvalidArgument(
        "a Redis address needs to be redis://HOST:PORT, or rediss://HOST:PORT for TLS, with any "
        "USER@ before the host, and no database but 0");
  }
  return Url{*std::move(address), *std::move(user), tls};
}

}  // namespace tensorops::redis
