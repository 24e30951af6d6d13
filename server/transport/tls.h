#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "core/base/mutex.h"
#include "server/config/config.h"

using SSL = struct ssl_st;
using SSL_CTX = struct ssl_ctx_st;

namespace grpc {
class ServerCredentials;
}

namespace tensorops::server {

// The server's certificate and the authority of its clients, if it has them.
class Tls {
 public:
  // Fails, naming the flag, unless the files are valid.
  static absl::StatusOr<std::unique_ptr<Tls>> Create(const TlsFiles& files);
  ~Tls();

  // Plain text if there is no certificate. They must not outlive this object.
  std::shared_ptr<grpc::ServerCredentials> MakeCredentials() const;

  // For a connection that gRPC does not serve. Null if there is no certificate, and otherwise the
  // caller's to free. Thread-safe.
  SSL* NewSession() const;

  // Gives new connections the files as they are now. Invalid ones, such as a key whose certificate
  // has yet to be replaced, are logged, and the present ones stay. For one thread.
  void Reload();

 private:
  class MemoryFile;

  explicit Tls(TlsFiles files);
  absl::Status Load();

  const TlsFiles files_;
  // gRPC watches these copies and not the real files, because with invalid ones it would fail every
  // handshake. The key and its certificate share one, so that they change together.
  const std::unique_ptr<MemoryFile> identity_;
  const std::unique_ptr<MemoryFile> client_ca_;
  absl::Status last_load_;
  mutable Mutex mutex_;
  std::shared_ptr<SSL_CTX> context_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
