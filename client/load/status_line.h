#pragma once

#include <unistd.h>

#include <cstdio>
#include <string>

#include "client/load/clock.h"

namespace tensorops::load {

// Live progress on standard error. A terminal gets one line that is rewritten and at last erased; a
// log gets a line now and then.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  ~StatusLine() {
    if (on_terminal_) Rewrite("");
  }

  void Show(const std::string& text) {
    if (on_terminal_) return Rewrite(text);
    if (Clock::now() < next_log_line_) return;
    next_log_line_ = Clock::now() + kLogInterval;
    std::fprintf(stderr, "%s\n", text.c_str());
  }

 private:
  static constexpr std::chrono::seconds kLogInterval{5};

  // Wrapping is off meanwhile, since a carriage return cannot go back up a row.
  static void Rewrite(const std::string& text) {
    std::fprintf(stderr, "\r\x1b[?7l%s\x1b[K\x1b[?7h", text.c_str());
  }

  const bool on_terminal_ = isatty(STDERR_FILENO) == 1;
  Clock::time_point next_log_line_ = Clock::now() + kLogInterval;
};

}  // namespace tensorops::load
