#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/executor/executor.h"
#include "server/transport/tls.h"

namespace tensorops::server {

// The gRPC listener and its threads. Destroying it refuses new calls, gives those in flight the
// drain timeout to finish, and cancels the rest. Its address must have passed CheckListenAddresses.
class RpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Executor& executor, const Tls& tls);
  virtual ~RpcServer() = default;

  // With the port that was bound.
  virtual const std::string& address() const = 0;
};

}  // namespace tensorops::server
