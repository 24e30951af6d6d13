#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "server/config.h"

namespace grpc {
class ServerCredentials;
}

namespace tensorops::server {

// Plain text without a certificate. Otherwise checks the files now, and reads them again each
// second, so that new connections get rotated ones.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const TlsFiles& files);

}  // namespace tensorops::server
