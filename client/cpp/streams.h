#pragma once

#include <absl/time/clock.h>

#include <algorithm>
#include <optional>

#include "client/cpp/transport.h"

// What the streams of maps and of backups share.
namespace tensorops::client_internal {

// Sends a batch of any size as the `entries` of as many ImportMapRequests as it takes.
absl::Status WriteEntries(Stream& stream, const std::optional<MapSpec>& spec,
                          const TransferredEntries& entries);

// Repeats the opening of a stream, which changes nothing on the server.
template <typename Open>
auto OpenWithRetries(const Route& route, Open open) {
  client_internal::RetrySchedule retries = ScheduleRetries(route, Effect::kRead);
  while (true) {
    auto opened = open();
    const std::optional<absl::Time> next = retries.NextAttempt(opened.status(), absl::Now());
    if (!next) return opened;
    while (absl::Now() < *next) {
      if (IsInterrupted(route)) return opened;
      absl::SleepFor(std::min(*next - absl::Now(), kInterruptInterval));
    }
  }
}

}  // namespace tensorops::client_internal
