#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>

#include <optional>

namespace tensorops::client_internal {

// Whether a call changes anything on the server.
enum class Effect { kRead, kWrite };

// Decides whether and when one call is sent again.
class RetrySchedule {
 public:
  RetrySchedule(Effect effect, int max_attempts, absl::Time deadline)
      : effect_(effect), attempts_left_(max_attempts), deadline_(deadline) {}

  // Takes the outcome of an attempt that ended at `now`, and gives the time of the next, if any.
  std::optional<absl::Time> NextAttempt(const absl::Status& outcome, absl::Time now);

 private:
  Effect effect_;
  int attempts_left_;
  absl::Time deadline_;
  absl::Duration longest_pause_ = absl::Milliseconds(25);
};

}  // namespace tensorops::client_internal
