#include "client/cpp/retry.h"

#include <algorithm>
#include <random>

#include "tensorops/reason.h"

namespace tensorops::client_internal {
namespace {

constexpr int kPauseGrowth = 3;
constexpr absl::Duration kPauseLimit = absl::Seconds(2);

// Even an insert is unsafe to repeat blindly: it could undo what another caller wrote in between.
bool IsSafeToRepeat(Effect effect, const absl::Status& outcome) {
  return absl::IsUnavailable(outcome) &&
         (effect == Effect::kRead || ReasonOf(outcome) == Reason::kOverloaded);
}

// Spreads out the retries of callers that were refused at the same time.
double Jitter() {
  thread_local std::minstd_rand random(std::random_device{}());
  return std::uniform_real_distribution(0.5, 1.0)(random);
}

}  // namespace

std::optional<absl::Time> RetrySchedule::NextAttempt(const absl::Status& outcome, absl::Time now) {
  if (--attempts_left_ <= 0 || !IsSafeToRepeat(effect_, outcome)) return std::nullopt;
  const absl::Time next = now + longest_pause_ * Jitter();
  longest_pause_ = std::min(longest_pause_ * kPauseGrowth, kPauseLimit);
  // The last failure is more useful than the DEADLINE_EXCEEDED that waiting would end in.
  if (next >= deadline_) return std::nullopt;
  return next;
}

}  // namespace tensorops::client_internal
