#pragma once

#include <string_view>

// Whether an address is local, and whether it would be proxied. The Python client's _address.py has
// the same rules.
namespace tensorops::client_internal {

// Whether connections to `address` stay on this machine. No name is looked up, so the only name
// that counts is localhost.
bool IsLocalAddress(std::string_view address);

// The environment variable that gives gRPC a proxy for `address`, or empty. gRPC still goes direct
// to a host that no_proxy lists.
std::string_view ProxyVariableFor(std::string_view address);

}  // namespace tensorops::client_internal
