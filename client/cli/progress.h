#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <optional>

namespace tensorops::cli {

// Reports on a long transfer to standard error: on a terminal in one line, which is erased at the
// end, and elsewhere in a line every few seconds. A short transfer shows nothing.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void Update(int64_t entries, std::optional<double> fraction);

 private:
  const bool on_terminal_;
  const absl::Time start_;
  absl::Time last_report_;
};

}  // namespace tensorops::cli
