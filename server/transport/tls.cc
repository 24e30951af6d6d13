#include "server/transport/tls.h"

#include <fcntl.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "core/base/status.h"
#include "server/config/text_file.h"

// The only user of gRPC's experimental TLS API, which changes between releases.
namespace tensorops::server {

// A file with a path, that never reaches a disk.
class Tls::MemoryFile {
 public:
  explicit MemoryFile(std::string text = "")
      : descriptor_(memfd_create("tls", MFD_CLOEXEC)), text_(std::move(text)) {
    // What was not written fails the checks that follow.
    [[maybe_unused]] const ssize_t written = write(descriptor_, text_.data(), text_.size());
  }
  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  std::string path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }
  const std::string& text() const { return text_; }

  // In one step, and under the same path.
  void Become(const MemoryFile& other) {
    dup3(other.descriptor_, descriptor_, O_CLOEXEC);
    text_ = other.text_;
  }

 private:
  const int descriptor_;
  std::string text_;
};

Tls::Tls(TlsFiles files)
    : files_(std::move(files)),
      identity_(std::make_unique<MemoryFile>()),
      client_ca_(std::make_unique<MemoryFile>()) {}

Tls::~Tls() = default;

absl::StatusOr<std::unique_ptr<Tls>> Tls::Create(const TlsFiles& files) {
  std::unique_ptr<Tls> tls(new Tls(files));
  RETURN_IF_ERROR(tls->Load());
  return tls;
}

absl::Status Tls::Load() {
  if (files_.certificate.empty()) return absl::OkStatus();
  const MemoryFile identity(ReadTextFile(files_.certificate).value_or("") + "\n" +
                            ReadTextFile(files_.key).value_or(""));
  const MemoryFile client_ca(ReadTextFile(files_.client_ca).value_or(""));
  if (identity.text() == identity_->text() && client_ca.text() == client_ca_->text()) {
    return absl::OkStatus();
  }

  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  const auto refuse = [](std::string_view flag, const std::string& path, std::string_view needed) {
    ERR_clear_error();
    return InvalidArgument("{} {} needs to be a readable PEM file with {}", flag, path, needed);
  };
  if (SSL_CTX_use_certificate_chain_file(context.get(), identity.path().c_str()) != 1) {
    return refuse("--tls-cert", files_.certificate, "the server's certificate");
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), identity.path().c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return refuse("--tls-key", files_.key, "the unencrypted key of the certificate in --tls-cert");
  }
  if (!files_.client_ca.empty() &&
      SSL_CTX_load_verify_locations(context.get(), client_ca.path().c_str(), nullptr) != 1) {
    return refuse("--tls-client-ca", files_.client_ca, "at least one certificate");
  }
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  // A resumed session would outlive its client's certificate.
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_num_tickets(context.get(), 0);
  if (!files_.client_ca.empty()) {
    SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
  {
    const Lock lock(mutex_);
    context_ = context;
  }
  identity_->Become(identity);
  client_ca_->Become(client_ca);
  spdlog::info("loaded the certificate {}", files_.certificate);
  return absl::OkStatus();
}

SSL* Tls::NewSession() const {
  const Lock lock(mutex_);
  if (context_ == nullptr) return nullptr;
  SSL* const session = SSL_new(context_.get());
  // Null would mean plain text.
  if (session == nullptr) throw std::bad_alloc();
  return session;
}

void Tls::Reload() {
  const absl::Status status = Load();
  if (std::exchange(last_load_, status) != status && !status.ok()) {
    spdlog::error("keeping the present certificates: {}", MessageOf(status));
  }
}

std::shared_ptr<grpc::ServerCredentials> Tls::MakeCredentials() const {
  namespace experimental = grpc::experimental;
  if (files_.certificate.empty()) return grpc::InsecureServerCredentials();
  const bool mutual = !files_.client_ca.empty();
  const auto provider = std::make_shared<experimental::FileWatcherCertificateProvider>(
      identity_->path(), identity_->path(), mutual ? client_ca_->path() : "",
      /*refresh_interval_sec=*/1);
  // It fails only for a null provider.
  auto options = *experimental::TlsServerCredentialsOptions::Create(provider);
  if (mutual) {
    options.set_root_certificate_provider(provider);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return experimental::TlsServerCredentials(options);
}

}  // namespace tensorops::server
