#include "core/maps/sweep_clock.h"

#include <algorithm>

namespace tensorops {

absl::Time SweepClock::Now(absl::Time wall, Steady::time_point steady,
                           absl::Duration time_to_live) {
  // Smaller steps forward only delay sweeps by as much, and are not worth a stretch each.
  constexpr absl::Duration kLeastJump = absl::Milliseconds(100);
  const absl::Duration elapsed = absl::FromChrono(steady.time_since_epoch());
  const absl::Time origin = wall - elapsed;
  while (!stretches_.empty() && stretches_.back().origin > origin) stretches_.pop_back();
  if (stretches_.empty() || stretches_.back().origin + kLeastJump < origin) {
    if (!stretches_.empty()) stretches_.back().end = std::min(stretches_.back().end, steady);
    stretches_.push_back({origin});
  }
  stretches_.back().end = Steady::time_point::max();

  const Steady::time_point oldest_write = steady - absl::ToChronoNanoseconds(time_to_live);
  return std::ranges::lower_bound(stretches_, oldest_write, {}, &Stretch::end)->origin + elapsed;
}

}  // namespace tensorops
