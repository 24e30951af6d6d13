#include "client/cli/connection.h"
#include <absl/strings/ascii.h>
#include <cstdlib>
#include "client/cli/commands.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/io/file.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// Empty if the option was not given.
absl::StatusOr<std::string> ReadFile(const Parameter& path) {
  if (!path.given) return std::string();
  ASSIGN_OR_RETURN(Input input, Input::Open(path.text));
  const absl::StatusOr<std::string_view> contents = input.ReadRest();
  if (!contents.ok()) return WithContext(path.text, contents.status());
  // An empty --ca-cert would otherwise mean trusting the system's authorities.
  if (contents->empty()) return InvalidArgument("{}: {} is empty", path.name, path.text);
  return std::string(*contents);
}

struct Health {
  Command command;

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const bool serving, client.IsServing());
    if (serving) return Print("SERVING\n");
    RETURN_IF_ERROR(Print("NOT_SERVING\n"));
    return absl::FailedPreconditionError("the server is starting or shutting down");
  }
};

struct Info {
  Command command;
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const ServerInfo server, client.GetServerInfo());
    return report.Print(server);
  }
};

}  // namespace

absl::StatusOr<ClientOptions> ConnectionOptions::Resolve() const {
  if (resolved) return *resolved;
  ClientOptions options;
  if (address.given) options.addresses = SplitList(address.text);
  if (timeout.given && !absl::ParseDuration(timeout.text, &options.timeout)) {
    return InvalidArgument("--timeout is {}, but needs a number and a unit, such as 500ms or 2m",
                           Quoted(timeout.text));
  }
  // No option takes the token itself, because other users can see a command line.
  ASSIGN_OR_RETURN(options.token, ReadFile(token_file));
  if (const char* const token = std::getenv("TENSOROPS_TOKEN"); token && !token_file.given) {
    options.token = token;
  }
  absl::StripAsciiWhitespace(&options.token);
  options.allow_plaintext_tokens = allow_plaintext_tokens.given;
  if (uses_tls()) {
    options.tls = {.server_name = server_name.text};
    ASSIGN_OR_RETURN(options.tls->root_certificates, ReadFile(ca_cert));
    ASSIGN_OR_RETURN(options.tls->certificate_chain, ReadFile(client_cert));
    ASSIGN_OR_RETURN(options.tls->private_key, ReadFile(client_key));
  }
  resolved = options;
  return options;
}

absl::StatusOr<Client> ConnectionOptions::Connect() const {
  ASSIGN_OR_RETURN(const ClientOptions options, Resolve());
  return Client::Create(options);
}

std::string ConnectionOptions::Advice(const absl::Status& failure) const {
  if (absl::IsUnavailable(failure) && ReasonOf(failure) == Reason::kUnspecified) {
    return fmt::format(
        "Cannot connect, or the connection was lost. Start tensorops-server (scripts/serve in a "
        "checkout),\nor name a server with --address or TENSOROPS_ADDRESS. {}",
        uses_tls() ? "Check also that it uses TLS, and that the certificates fit."
                   : "If it uses TLS, add --tls or --ca-cert.");
  }
  if (absl::IsUnauthenticated(failure)) return "Give a token with --token-file or TENSOROPS_TOKEN.";
  if (absl::IsDeadlineExceeded(failure)) return "To wait longer, give --timeout.";
  return "";
}

void AddServerCommands(const Command& root) {
  root.Add<Health>("health",
                   {"Succeed if the server is ready for calls", "tensorops health --timeout 2s"});
  root.Add<Info>("info", {"Show the server's version and limits", "tensorops info --format json"});
}

}  // namespace tensorops::cli
