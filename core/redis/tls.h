#pragma once

#include <absl/status/statusor.h>
#include <openssl/ssl.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// TLS on a socket of ours. Neither Debian's hiredis nor conda-forge's is built with any.
namespace tensorops::redis {

// The certificate authorities that may sign a node's certificate. Thread-safe.
class Authorities {
 public:
  static absl::StatusOr<std::shared_ptr<const Authorities>> OfSystem();
  // INVALID_ARGUMENT unless the text has certificates, and all are sound.
  static absl::StatusOr<std::shared_ptr<const Authorities>> FromPem(std::string_view text);

 private:
  friend class TlsSession;

  Authorities();

  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context_;
};

// A certificate chain and its private key, for a node that requires mutual TLS. Thread-safe.
class ClientCertificate {
 public:
  // INVALID_ARGUMENT unless the text has sound certificates and the key of the first, unencrypted.
  static absl::StatusOr<std::shared_ptr<const ClientCertificate>> FromPem(std::string_view text);

 private:
  friend class TlsSession;

  ClientCertificate() = default;

  // The client's certificate, and then those of its issuers.
  std::vector<std::shared_ptr<X509>> chain_;
  std::shared_ptr<EVP_PKEY> key_;
};

// The client's side of one connection. It never blocks: the handshake advances with each Send and
// Receive, and no byte of the caller's leaves before the node is verified. Not thread-safe.
class TlsSession {
 public:
  // The certificate has to be for one of `hosts`, which are names or IP addresses. The first is
  // told to the node, if it is a name. `client_cert` may be null. The socket must outlive the
  // session.
  static absl::StatusOr<std::unique_ptr<TlsSession>> Start(const Authorities& authorities,
                                                           const ClientCertificate* client_cert,
                                                           int socket,
                                                           std::vector<std::string> hosts);

  // Like Connection::Send and Receive. What Send did not take has to be offered again. Receive
  // leaves behind nothing that poll would miss, given space for a record, which is 16 KiB.
  absl::StatusOr<size_t> Send(std::string_view bytes);
  absl::StatusOr<size_t> Receive(std::span<char> buffer);

  // Whether sending has to wait for the node's part of the handshake.
  bool needs_read() const;
  // Why the connection may have failed before its first reply, or nothing.
  std::string_view Advice() const;

 private:
  TlsSession(SSL* ssl, int socket, std::vector<std::string> hosts);

  static int Write(BIO* bio, const char* bytes, int size);
  static int Verify(int chain_is_sound, X509_STORE_CTX* store);
  // For an OpenSSL call that did not succeed. OK if it only has to wait.
  absl::Status Failure() const;

  const int socket_;
  const std::vector<std::string> hosts_;
  bool asked_for_certificate_ = false;
  const std::unique_ptr<SSL, decltype(&SSL_free)> ssl_;
};

}  // namespace tensorops::redis
