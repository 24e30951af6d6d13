#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

namespace tensorops::redis {

struct Address {
  // A name or an IP address, without brackets.
  std::string host;
  uint16_t port = 6379;

  // From HOST:PORT, where an IPv6 address may have brackets and the host may be empty.
  static std::optional<Address> Parse(std::string_view text);

  std::string text() const;

  friend bool operator==(const Address&, const Address&) = default;
  friend bool operator<(const Address& a, const Address& b) {
    return std::tie(a.host, a.port) < std::tie(b.host, b.port);
  }
};

bool IsIpAddress(const std::string& host);
// For an IP address as the resolver prints it.
bool IsLoopback(std::string_view ip);

// redis://[USER@]HOST[:PORT], or the same with rediss:// for TLS.
struct Url {
  Address address;
  // Empty for none.
  std::string user = {};
  bool tls = false;

  // Errors never quote the text, which may hold a password.
  static absl::StatusOr<Url> Parse(std::string_view text);

  friend bool operator==(const Url&, const Url&) = default;
};

}  // namespace tensorops::redis
