#pragma once

#include <absl/time/time.h>

#include <optional>
#include <string>
#include <vector>

namespace tensorops {

struct ClientOptions {
  // Certificates and keys are PEM text, not the names of files.
  struct Tls {
    // The authorities to trust. Empty for the system's.
    std::string root_certificates = {};
    // For mutual TLS. Give both or neither.
    std::string certificate_chain = {};
    std::string private_key = {};
    // The name to expect in the server's certificate, if it is not the address's host.
    std::string server_name = {};
  };

  // Each is HOST:PORT or unix:PATH. Calls go round-robin to those that can be reached, and to the
  // IP addresses of each HOST. Servers share maps only if they have the same Redis, so with
  // several addresses a server that has no Redis refuses writes.
  std::vector<std::string> addresses = {"127.0.0.1:50051"};
  // Without TLS, nothing is encrypted.
  std::optional<Tls> tls = {};
  // Sent as a bearer token, unless it is empty. It needs `tls`, except on loopback or a Unix
  // socket.
  std::string token = {};
  // Bounds each call, retries included, and each step of an import or export.
  absl::Duration timeout = absl::Seconds(30);
  // How often a call may be sent. A read is repeated after any UNAVAILABLE; a write only after
  // Reason::kOverloaded, which proves that it had no effect.
  int max_attempts = 4;
  // The server's --shared-memory-prefix, such as "/rank". Pipelines then pass their tensors through
  // shared memory. It needs one address, on this machine.
  std::string shared_memory = {};
  // Sends the token to other machines without TLS. For when a service mesh or a tunnel encrypts.
  bool allow_plaintext_tokens = false;
  // Lets each write go to just one of several servers that do not share their maps.
  bool allow_unshared_writes = false;
  // While a server is refusing many concurrent calls, attempts beyond what it takes fail here with
  // Reason::kOverloaded, unsent. Turn it off to load-test the server.
  bool throttle = true;
};

}  // namespace tensorops
