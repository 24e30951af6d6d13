#include "client/cli/commands.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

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

void AddServerCommands(const Command& root) {
  root.Add<Health>("health",
                   {"Succeed if the server is ready for calls", "tensorops health --timeout 2s"});
  root.Add<Info>("info", {"Show the server's version and limits", "tensorops info --format json"});
}

}  // namespace tensorops::cli
