#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace tensorops::server {

// Accepts connections in gRPC's place. Its own listener takes every descriptor that the process
// has, and before release 1.57 then stops for good.
//
// This one closes a connection at once if it is past a limit of OpenConnections.
class Listener {
 public:
  // Takes over a non-blocking socket. It is called on the listener's thread.
  using Adopt = std::function<void(int listening, int connection)>;

  // `address` must have passed CheckListenAddresses. `refused` counts, and must outlive the
  // listener.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::string& address,
                                                        std::atomic<size_t>& refused,
                                                        std::string_view flag = "--listen");
  virtual ~Listener() = default;

  // Call it only once.
  virtual void Start(Adopt adopt) = 0;
  // Refuses further connections.
  virtual void Stop() = 0;
  // Returns when the last bytes of every connection have been delivered, or at `deadline`.
  // Destroying the listener cuts those deliveries short.
  virtual void AwaitClosed(std::chrono::steady_clock::time_point deadline) = 0;
  // With the port that was bound.
  virtual const std::string& address() const = 0;
};

}  // namespace tensorops::server
