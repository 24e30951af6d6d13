#pragma once

#include <absl/time/time.h>

#include <chrono>
#include <vector>

namespace tensorops {

// The time by which a sweep may erase rows. Write times come from the wall clock, which can jump. A
// jump forward makes live rows look expired, and erasing them could not be undone when the clock is
// corrected. So such a jump counts only once every row written before it has really expired.
// Not thread-safe.
class SweepClock {
 public:
  using Steady = std::chrono::steady_clock;

  // Takes the present by both clocks, and must be called often enough to see each jump. Gives
  // `wall`, less any jumps forward that were seen within the last `time_to_live`.
  absl::Time Now(absl::Time wall, Steady::time_point steady, absl::Duration time_to_live);

 private:
  // A stretch of time in which the two clocks ran together.
  struct Stretch {
    // What the wall clock would have shown at the steady clock's zero.
    absl::Time origin;
    Steady::time_point end = Steady::time_point::max();
  };

  // Oldest first, with ascending origins: a jump back drops the stretches that it makes redundant.
  std::vector<Stretch> stretches_;
};

}  // namespace tensorops
