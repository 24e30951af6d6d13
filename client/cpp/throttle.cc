#include "client/cpp/throttle.h"

#include <algorithm>

#include "tensorops/reason.h"

namespace tensorops::client_internal {

Throttle::Calls& Throttle::Of(std::string_view method) {
  const auto known = methods_.find(method);
  return known != methods_.end() ? known->second : methods_[std::string(method)];
}

bool Throttle::TryBegin(std::string_view method, absl::Time now) {
  const Lock lock(mutex_);
  Calls& calls = Of(method);
  if (now < calls.limit_end && calls.in_flight >= calls.limit) return false;
  ++calls.in_flight;
  return true;
}

void Throttle::End(std::string_view method, const absl::Status& outcome, absl::Time now) {
  const Lock lock(mutex_);
  Calls& calls = Of(method);
  --calls.in_flight;
  if (outcome.ok() && ++calls.successes % kSuccessesPerRaise == 0) ++calls.limit;
  if (outcome.ok() || ReasonOf(outcome) != Reason::kOverloaded) return;
  const size_t lowered = now < calls.limit_end ? calls.limit - 1 : calls.in_flight;
  calls.limit = std::max(kLowestLimit, std::min(lowered, calls.in_flight));
  calls.limit_end = now + kLimitLifetime;
}

}  // namespace tensorops::client_internal
