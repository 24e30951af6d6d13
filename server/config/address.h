#pragma once

#include <absl/status/statusor.h>
#include <sys/socket.h>

#include <string>
#include <string_view>

#include "server/config/config.h"

namespace tensorops::server {

bool IsLoopback(const sockaddr& address);

bool IsUnixAddress(std::string_view address);

// The PATH of unix:PATH.
std::string_view UnixPathOf(std::string_view address);

// The HOST of HOST:PORT, with its brackets if it has them. INVALID_ARGUMENT names `flag`.
absl::StatusOr<std::string> HostOf(std::string_view flag, std::string_view address);

std::string WithoutBrackets(const std::string& host);

// Refuses an address that would let other machines in unchecked or take their tokens
// unencrypted, and a socket file on which another server listens, which would be taken over.
absl::Status CheckListenAddresses(const Config& config);

}  // namespace tensorops::server
