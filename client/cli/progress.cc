#include "client/cli/progress.h"

#include <absl/time/clock.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>

namespace tensorops::cli {
namespace {

constexpr char kEraseLine[] = "\r\x1b[K";
constexpr absl::Duration kTerminalInterval = absl::Milliseconds(200);
constexpr absl::Duration kLogInterval = absl::Seconds(5);

}  // namespace

Progress::Progress()
    : on_terminal_(isatty(STDERR_FILENO) == 1), start_(absl::Now()), last_report_(start_) {}

Progress::~Progress() {
  if (on_terminal_ && last_report_ != start_) std::fputs(kEraseLine, stderr);
}

void Progress::Update(int64_t entries, std::optional<double> fraction) {
  const absl::Time now = absl::Now();
  if (now - last_report_ < (on_terminal_ ? kTerminalInterval : kLogInterval)) return;
  last_report_ = now;
  const std::string report = fmt::format(
      "{}{} entries, {:.0f} a second", fraction ? fmt::format("{:3.0f}%  ", *fraction * 100) : "",
      entries, static_cast<double>(entries) / absl::ToDoubleSeconds(now - start_));
  std::fputs((on_terminal_ ? kEraseLine + report : report + "\n").c_str(), stderr);
}

}  // namespace tensorops::cli
