#include "server/salvage_command.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <cstdio>
#include <string_view>

#include "core/base/status.h"
#include "core/maps/disk/salvage.h"

namespace tensorops::server {
namespace {

enum ExitStatus { kWhole = 0, kFailed = 1, kMisused = 2, kSavedInPart = 3 };

constexpr char kUsage[] = R"(Usage: tensorops-server salvage FROM TO

Copies what is readable in the data directory FROM into the new directory TO, and
reports what is not. FROM is never changed, and no server may be using it.

Exits with 0 if everything was saved, 3 if anything is or may be lost, and 1 if
nothing was saved.
)";

void Print(const SalvageReport& report, std::string_view to) {
  for (const std::string& damage : report.damage) fmt::print("damage: {}\n", damage);
  for (const SalvageReport::SavedMap& map : report.maps) {
    fmt::print("map {}: saved {} records\n", map.name, map.records);
    for (const std::string& loss : map.losses) fmt::print("map {}: LOST {}\n", map.name, loss);
  }
  for (const SalvageReport::SavedPipeline& pipeline : report.pipelines) {
    fmt::print("pipeline {}: saved {} versions\n", pipeline.name, pipeline.versions);
    for (const int64_t version : pipeline.lost_versions) {
      fmt::print("pipeline {}: LOST version {}\n", pipeline.name, version);
    }
  }
  fmt::print("{} maps are in {}; serve them with --store dir:{}\n", report.maps.size(), to, to);
  if (!report.whole()) {
    fmt::print("Rows of a map with losses may be missing, stale, or back after an erase.\n");
  }
  if (!report.damage.empty()) {
    fmt::print("Any map may also lack its latest writes, imports or swaps.\n");
  }
}

}  // namespace

int RunSalvage(int argc, char** argv) {
  if (argc == 2 && (argv[1] == std::string_view("--help") || argv[1] == std::string_view("-h"))) {
    std::fputs(kUsage, stdout);
    return kWhole;
  }
  if (argc != 3 || argv[1][0] == '-' || argv[2][0] == '-') {
    std::fputs(kUsage, stderr);
    return kMisused;
  }
  umask(S_IRWXG | S_IRWXO);  // RocksDB takes no mode for its files.
  const absl::StatusOr<SalvageReport> report = Salvage(argv[1], argv[2]);
  if (!report.ok()) {
    fmt::print(stderr, "nothing was saved: {}\n", MessageOf(report.status()));
    return kFailed;
  }
  Print(*report, argv[2]);
  return report->whole() ? kWhole : kSavedInPart;
}

}  // namespace tensorops::server
