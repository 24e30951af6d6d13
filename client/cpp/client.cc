#include "tensorops/client.h"

#include <algorithm>

#include "client/cpp/address.h"
#include "client/cpp/pipelines.h"
#include "client/cpp/shared_memory.h"
#include "client/cpp/transport.h"
#include "core/base/status.h"

namespace tensorops {
namespace {

bool IsVisibleAscii(std::string_view text) {
  return std::all_of(text.begin(), text.end(), [](char c) { return c > ' ' && c <= '~'; });
}

absl::Status CheckAddress(std::string_view address) {
  if (address.starts_with("unix:") && address != "unix:") return absl::OkStatus();
  // Left to gRPC, a URL or a missing port would end in a puzzling failure to resolve or connect.
  const size_t colon = address.rfind(':');
  const bool has_host_and_port = colon != address.npos && colon != 0 &&
                                 address.find_last_not_of("0123456789") == colon &&
                                 colon + 1 != address.size();
  if (has_host_and_port && IsVisibleAscii(address) && address.find('/') == address.npos) {
    return absl::OkStatus();
  }
  return InvalidArgument("the address is {}, but needs to be HOST:PORT or unix:PATH",
                         Quoted(address));
}

// Catches the name of a file given for its text, which gRPC would report as an unreachable server.
absl::Status CheckPem(std::string_view what, std::string_view text) {
  if (text.empty() || text.find("-----BEGIN ") != text.npos) return absl::OkStatus();
  return InvalidArgument("{} needs to be PEM text, with a -----BEGIN line", what);
}

absl::Status CheckTls(const ClientOptions::Tls& tls) {
  if (tls.certificate_chain.empty() != tls.private_key.empty()) {
    return InvalidArgument("a client certificate and its private key need to be given together");
  }
  RETURN_IF_ERROR(CheckPem("the root certificate", tls.root_certificates));
  RETURN_IF_ERROR(CheckPem("the client certificate", tls.certificate_chain));
  return CheckPem("the private key", tls.private_key);
}

absl::Status CheckToken(const ClientOptions& options) {
  // gRPC aborts the process on metadata that it cannot send.
  if (!IsVisibleAscii(options.token)) {
    return InvalidArgument("the token needs to be ASCII, without spaces or line breaks");
  }
  if (options.token.empty() || options.tls || options.allow_plaintext_tokens) {
    return absl::OkStatus();
  }
  for (const std::string& address : options.addresses) {
    if (client_internal::IsLocalAddress(address)) continue;
    return InvalidArgument(
        "the token would go to {} unencrypted; use TLS, or if a service mesh encrypts, set "
        "allow_plaintext_tokens (--allow-plaintext-tokens on a command line)",
        address);
  }
  return absl::OkStatus();
}

absl::Status CheckSharedMemory(const ClientOptions& options) {
  const std::string& prefix = options.shared_memory;
  if (prefix.size() < 2 || prefix.rfind('/') != 0 || prefix.find('\0') != prefix.npos) {
    return InvalidArgument(
        "shared memory is {}, but needs to be the server's --shared-memory-prefix, such as /rank",
        Quoted(prefix));
  }
  if (options.addresses.size() == 1) return absl::OkStatus();
  return InvalidArgument("shared memory needs one address, but there are {}",
                         options.addresses.size());
}

absl::Status CheckOptions(const ClientOptions& options) {
  if (options.addresses.empty()) return InvalidArgument("addresses is empty, but needs a server");
  for (const std::string& address : options.addresses) RETURN_IF_ERROR(CheckAddress(address));
  RETURN_IF_ERROR(CheckToken(options));
  if (options.tls) RETURN_IF_ERROR(CheckTls(*options.tls));
  if (!options.shared_memory.empty()) RETURN_IF_ERROR(CheckSharedMemory(options));
  if (options.timeout <= absl::ZeroDuration()) {
    return InvalidArgument("the timeout is {}, but needs to be positive",
                           absl::FormatDuration(options.timeout));
  }
  if (options.max_attempts < 1) {
    return InvalidArgument("max_attempts is {}, but needs to be 1 or more", options.max_attempts);
  }
  return absl::OkStatus();
}

}  // namespace

client_internal::Route client_internal::Routes::Open(const ClientOptions& options) {
  return {.transport = Connect(options),
          .declared_inputs = MakeDeclaredInputs(),
          .timeout = options.timeout,
          .shared_regions =
              options.shared_memory.empty() ? nullptr : MakeSharedRegions(options.shared_memory)};
}

absl::StatusOr<Client> Client::Create(const ClientOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return Client(client_internal::Routes::Open(options));
}

Client Client::WithTimeout(absl::Duration timeout) const {
  Client copy = *this;
  copy.route_.timeout = timeout;
  return copy;
}

Client Client::WithDeadline(absl::Time deadline) const {
  Client copy = *this;
  copy.route_.deadline = std::min(route_.deadline, deadline);
  return copy;
}

}  // namespace tensorops
