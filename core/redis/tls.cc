#include "core/redis/tls.h"

#include <absl/strings/str_join.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/base/status.h"
#include "core/redis/address.h"

namespace tensorops::redis {
namespace {

// OpenSSL keeps errors by thread, where they would be taken for those of a later call.
std::string TakeTlsError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason == nullptr ? "unknown error" : reason;
}

absl::Status CannotStartTls() {
  return absl::UnavailableError("cannot start TLS: " + TakeTlsError());
}

std::unique_ptr<BIO, decltype(&BIO_free)> TextReader(std::string_view text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// OpenSSL would otherwise ask at the terminal.
int NoPassphrase(char*, int, int, void*) { return 0; }

absl::StatusOr<std::vector<std::shared_ptr<X509>>> CertificatesIn(std::string_view text) {
  const auto pem = TextReader(text);
  std::vector<std::shared_ptr<X509>> certificates;
  ERR_clear_error();
  while (X509* const certificate = PEM_read_bio_X509(pem.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(certificate, X509_free);
  }
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  ERR_clear_error();
  if (certificates.empty() || !at_end) {
    return InvalidArgument("needs to hold whole certificates, as PEM");
  }
  return certificates;
}

bool IsCertificateOf(X509* certificate, const std::string& host) {
  unsigned flags = X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS;
  if (IsIpAddress(host)) {
    // Without alternative names, the common name stands in for an address as it does for a name.
    if (X509_get_ext_by_NID(certificate, NID_subject_alt_name, -1) >= 0) {
      return X509_check_ip_asc(certificate, host.c_str(), 0) == 1;
    }
    flags = X509_CHECK_FLAG_NO_WILDCARDS;
  }
  return X509_check_host(certificate, host.data(), host.size(), flags, nullptr) == 1;
}

}  // namespace

Authorities::Authorities() : context_(SSL_CTX_new(TLS_client_method()), SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  if (context == nullptr) return;
  if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION) {
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  }
  // A reply that is cut short shows by itself.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  // An authority need not be a root.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
}

absl::StatusOr<std::shared_ptr<const Authorities>> Authorities::OfSystem() {
  std::shared_ptr<const Authorities> authorities(new Authorities);
  SSL_CTX* const context = authorities->context_.get();
  if (context == nullptr || SSL_CTX_set_default_verify_paths(context) != 1) return CannotStartTls();
  return authorities;
}

absl::StatusOr<std::shared_ptr<const Authorities>> Authorities::FromPem(std::string_view text) {
  std::shared_ptr<const Authorities> authorities(new Authorities);
  if (authorities->context_ == nullptr) return CannotStartTls();
  X509_STORE* const store = SSL_CTX_get_cert_store(authorities->context_.get());
  ASSIGN_OR_RETURN(const auto certificates, CertificatesIn(text));
  for (const std::shared_ptr<X509>& certificate : certificates) {
    if (X509_STORE_add_cert(store, certificate.get()) != 1) return CannotStartTls();
  }
  return authorities;
}

absl::StatusOr<std::shared_ptr<const ClientCertificate>> ClientCertificate::FromPem(
    std::string_view text) {
  std::shared_ptr<ClientCertificate> client_cert(new ClientCertificate);
  ASSIGN_OR_RETURN(client_cert->chain_, CertificatesIn(text));
  client_cert->key_.reset(
      PEM_read_bio_PrivateKey(TextReader(text).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  const bool fits =
      client_cert->key_ != nullptr &&
      X509_check_private_key(client_cert->chain_.front().get(), client_cert->key_.get()) == 1;
  ERR_clear_error();
  if (fits) return client_cert;
  return InvalidArgument("needs to hold the first certificate's private key, as unencrypted PEM");
}

TlsSession::TlsSession(SSL* ssl, int socket, std::vector<std::string> hosts)
    : socket_(socket), hosts_(std::move(hosts)), ssl_(ssl, SSL_free) {}

absl::StatusOr<std::unique_ptr<TlsSession>> TlsSession::Start(const Authorities& authorities,
                                                              const ClientCertificate* client_cert,
                                                              int socket,
                                                              std::vector<std::string> hosts) {
  // OpenSSL's own writing would raise SIGPIPE.
  static const BIO_METHOD* const writing = [] {
    BIO_METHOD* const method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "send");
    BIO_meth_set_write(method, Write);
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return method;
  }();
  // The dot that keeps a resolver from its search list is in no certificate.
  for (std::string& host : hosts) {
    if (host.ends_with('.')) host.pop_back();
  }
  SSL* const ssl = SSL_new(authorities.context_.get());
  if (ssl == nullptr) return CannotStartTls();
  std::unique_ptr<TlsSession> session(new TlsSession(ssl, socket, std::move(hosts)));
  SSL_set_bio(ssl, BIO_new_socket(socket, BIO_NOCLOSE), BIO_new(writing));
  const std::string& host = session->hosts_.front();
  if (SSL_get_rbio(ssl) == nullptr || SSL_get_wbio(ssl) == nullptr ||
      SSL_set_app_data(ssl, session.get()) != 1 ||
      (!IsIpAddress(host) && SSL_set_tlsext_host_name(ssl, host.c_str()) != 1)) {
    return CannotStartTls();
  }
  if (client_cert != nullptr) {
    bool accepted = SSL_use_certificate(ssl, client_cert->chain_.front().get()) == 1 &&
                    SSL_use_PrivateKey(ssl, client_cert->key_.get()) == 1;
    for (const std::shared_ptr<X509>& issuer : std::span(client_cert->chain_).subspan(1)) {
      accepted = accepted && SSL_add1_chain_cert(ssl, issuer.get()) == 1;
    }
    if (!accepted) return CannotStartTls();
  }
  BIO_set_data(SSL_get_wbio(ssl), session.get());
  BIO_set_init(SSL_get_wbio(ssl), 1);
  SSL_set_verify(ssl, SSL_VERIFY_PEER, Verify);
  const auto note_request = [](SSL*, void* self) {
    static_cast<TlsSession*>(self)->asked_for_certificate_ = true;
    return 1;
  };
  SSL_set_cert_cb(ssl, note_request, session.get());
  SSL_set_connect_state(ssl);
  return session;
}

int TlsSession::Write(BIO* bio, const char* bytes, int size) {
  const auto* const self = static_cast<const TlsSession*>(BIO_get_data(bio));
  const ssize_t count = send(self->socket_, bytes, static_cast<size_t>(size), MSG_NOSIGNAL);
  BIO_clear_retry_flags(bio);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) BIO_set_retry_write(bio);
  return static_cast<int>(count);
}

// OpenSSL's own check takes one IP address at most.
int TlsSession::Verify(int chain_is_sound, X509_STORE_CTX* store) {
  if (chain_is_sound != 1) return 0;
  const auto* const ssl = static_cast<const SSL*>(
      X509_STORE_CTX_get_ex_data(store, SSL_get_ex_data_X509_STORE_CTX_idx()));
  const auto* const self = static_cast<const TlsSession*>(SSL_get_app_data(ssl));
  const auto fits = [&](const std::string& host) {
    return IsCertificateOf(X509_STORE_CTX_get0_cert(store), host);
  };
  if (std::any_of(self->hosts_.begin(), self->hosts_.end(), fits)) return 1;
  X509_STORE_CTX_set_error(store, X509_V_ERR_HOSTNAME_MISMATCH);
  return 0;
}

absl::StatusOr<size_t> TlsSession::Send(std::string_view bytes) {
  ERR_clear_error();
  size_t sent = 0;
  for (size_t count = 0; sent < bytes.size(); sent += count) {
    if (SSL_write_ex(ssl_.get(), &bytes[sent], bytes.size() - sent, &count) == 1) continue;
    RETURN_IF_ERROR(Failure());
    break;
  }
  return sent;
}

absl::StatusOr<size_t> TlsSession::Receive(std::span<char> buffer) {
  ERR_clear_error();
  size_t received = 0;
  for (size_t count = 0; buffer.size() - received >= SSL3_RT_MAX_PLAIN_LENGTH; received += count) {
    errno = 0;
    if (SSL_read_ex(ssl_.get(), &buffer[received], buffer.size() - received, &count) == 1) continue;
    // What the node sent before closing explains more than the close, which the next call reports.
    if (absl::Status failure = Failure(); !failure.ok() && received == 0) return failure;
    break;
  }
  return received;
}

bool TlsSession::needs_read() const {
  return SSL_is_init_finished(ssl_.get()) == 0 && SSL_want_read(ssl_.get());
}

std::string_view TlsSession::Advice() const {
  if (asked_for_certificate_) {
    return SSL_get_certificate(ssl_.get()) == nullptr
               ? "it asks for a client certificate (tls-auth-clients); give one in "
                 "--redis-client-cert and --redis-client-key"
               : "it may not trust --redis-client-cert, or that may have expired";
  }
  if (SSL_get_state(ssl_.get()) == TLS_ST_CW_CLNT_HELLO &&
      BIO_number_written(SSL_get_wbio(ssl_.get())) > 0) {
    return "if that port has no TLS, use redis://; otherwise it needs TLS 1.2 or later";
  }
  return {};
}

absl::Status TlsSession::Failure() const {
  const int system_error = errno;
  const int kind = SSL_get_error(ssl_.get(), 0);
  if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return absl::OkStatus();
  const std::string reason = TakeTlsError();
  const long verdict = SSL_get_verify_result(ssl_.get());
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH) {
    return absl::UnauthenticatedError("has a certificate that is not for " +
                                      absl::StrJoin(hosts_, " or "));
  }
  if (verdict != X509_V_OK) {
    return Error(absl::StatusCode::kUnauthenticated,
                 "has a certificate that cannot be trusted: {} (--redis-ca-cert)",
                 X509_verify_cert_error_string(verdict));
  }
  if (kind == SSL_ERROR_SSL) return absl::UnavailableError("TLS failed: " + reason);
  return absl::UnavailableError(kind == SSL_ERROR_SYSCALL && system_error != 0
                                    ? std::generic_category().message(system_error)
                                    : "it closed the connection");
}

}  // namespace tensorops::redis
