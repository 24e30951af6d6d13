#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/executor/executor.h"
#include "server/transport/tls.h"

namespace tensorops::server {

// The HTTP listener and its threads. Its address must have passed CheckListenAddresses.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Executor& executor, const Tls& tls);
  // Gives the calls in flight what is left of the drain timeout, and cancels the rest.
  virtual ~HttpServer() = default;

  // Starts the drain timeout: refuses new connections, and closes each other after its call.
  virtual void BeginClosing() = 0;
  // With the port that was bound.
  virtual const std::string& address() const = 0;
};

}  // namespace tensorops::server
