#include <cstdio>
#include <cstdlib>
#include <new>

#include "client/cli/commands.h"
#include "client/cli/connection.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops::cli {
namespace {

constexpr char kSummary[] =
    R"(Runs TensorFlow ops and pipelines on a tensorops server, and manages its maps.

A tensor is given as one of:
  an inline value   7   apple   0,10,100   '[[1.5, nan], [2, 3]]'
  a file            .csv, .tsv, .json, .npy, .pb or .txt; any other as ./NAME
  standard input    -
Text is read as int64, float32, bool or string, unless a type is given.
)";
constexpr char kExamples[] =
    "tensorops bucketize '[[-5,10000],[150,10]]' -b 0,10,100\n"
    "tensorops map load items items.csv\n"
    "tensorops map lookup items 3,1,99 --default 0\n"
    "tensorops map load --help";

// The server's messages name request fields. This adds advice in terms of the command's options.
std::string OptionAdvice(const absl::Status& failure) {
  switch (ReasonOf(failure)) {
    case Reason::kSpecChange:
      return "If that is meant, give --allow-spec-change.";
    case Reason::kKeyAbsent:
      return "For map lookup in a typed map, --default stands in for absent keys.";
    case Reason::kMapAbsent:
      return "To see the maps: tensorops map list";
    default:
      return "";
  }
}

// The pure Python package asks for the code and the reason, to raise the exception for them.
std::string FailureKind(const absl::Status& failure) {
  if (std::getenv("TENSOROPS_ERROR_CODES") == nullptr) return "";
  return fmt::format("[{} {}] ", failure.raw_code(), ReasonName(ReasonOf(failure)));
}

int Run(int argc, const char* const* argv) {
  CommandLine command_line(TENSOROPS_VERSION, {kSummary, kExamples});
  const Command root = command_line.root();
  const ConnectionOptions connection{root.Section("Connection")};
  AddOpCommands(root);
  const Command map = root.AddChild("map", {"Load, read and manage maps",
                                            "tensorops map load items items.csv\n"
                                            "tensorops map lookup items 3,1,99 --default 0"});
  AddTransferCommands(map);
  AddEntryCommands(map);
  AddMapCommands(map);
  AddTableCommands(root.AddChild("table", {"Load and manage tables of features",
                                           "tensorops table load items items.csv --key item"}));
  AddPipelineCommands(
      root.AddChild("pipeline", {"Run several ops in one call",
                                 "tensorops pipeline list\n"
                                 "tensorops pipeline run ranker price=9.5,120 items=items.npy"}));
  AddBackupCommands(root);
  AddServerCommands(root);
  AddLoadCommand(root, connection);

  const CommandLine::Outcome outcome = command_line.Parse(argc, argv);
  if (!outcome.mistake.empty()) std::fprintf(stderr, "tensorops: %s\n", outcome.mistake.c_str());
  if (!outcome.action) return outcome.exit_status;
  const absl::StatusOr<Client> client = connection.Connect();
  const absl::Status status = client.ok() ? outcome.action(*client) : client.status();
  if (status.ok()) return EXIT_SUCCESS;

  std::fprintf(stderr, "tensorops: %s%s\n", FailureKind(status).c_str(),
               Printable(MessageOf(status)).c_str());
  const std::string advice = connection.Advice(status) + OptionAdvice(status);
  if (!advice.empty()) std::fprintf(stderr, "%s\n", advice.c_str());
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace tensorops::cli

int main(int argc, char** argv) {
  tensorops::wire::TuneProcessForGrpc();
  try {
    return tensorops::cli::Run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("tensorops: out of memory\n", stderr);
    return EXIT_FAILURE;
  }
}
