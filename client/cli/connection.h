#pragma once

#include <optional>
#include <string>

#include "client/cli/command_line.h"

namespace tensorops::cli {

// The options that say which server to call, and how.
struct ConnectionOptions {
  Command command;
  const Parameter& address = command.Option(
      "-a,--address ADDRESS", "HOST:PORT or unix:PATH, or several with commas [127.0.0.1:50051]",
      "TENSOROPS_ADDRESS");
  const Parameter& timeout = command.Option(
      "--timeout DURATION", "For a call, or each step of a transfer [30s]", "TENSOROPS_TIMEOUT");
  const Parameter& token_file = command.Option(
      "--token-file FILE", "Holds a bearer token, which TENSOROPS_TOKEN can hold instead");
  const Parameter& allow_plaintext_tokens = command.Flag(
      "--allow-plaintext-tokens", "Send the token without TLS, because a service mesh encrypts",
      "TENSOROPS_ALLOW_PLAINTEXT_TOKENS");
  const Parameter& tls =
      command.Flag("--tls", "Use TLS; implied by each option below", "TENSOROPS_TLS");
  const Parameter& ca_cert = command.Option(
      "--ca-cert FILE", "Trust these authorities, not the system's", "TENSOROPS_CA_CERT");
  const Parameter& client_cert =
      command.Option("--client-cert FILE", "For mutual TLS", "TENSOROPS_CLIENT_CERT");
  const Parameter& client_key =
      command.Option("--client-key FILE", "Its private key", "TENSOROPS_CLIENT_KEY");
  const Parameter& server_name =
      command.Option("--server-name NAME", "Expect this name in the server's certificate",
                     "TENSOROPS_SERVER_NAME");

  // The files are read once, since they may be pipes.
  mutable std::optional<ClientOptions> resolved = {};

  absl::StatusOr<ClientOptions> Resolve() const;
  absl::StatusOr<Client> Connect() const;
  // Advice on these options, if they could have caused the failure. Otherwise empty.
  std::string Advice(const absl::Status& failure) const;

  bool uses_tls() const {
    return tls.given || ca_cert.given || client_cert.given || client_key.given || server_name.given;
  }
};

}  // namespace tensorops::cli
