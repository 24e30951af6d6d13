#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <utility>

#include "client/load/clock.h"
#include "client/load/random.h"
#include "tensorops/client.h"

// What each kind of call in a workload provides.
namespace tensorops::load {

enum class Answer { kUnchecked, kRight, kWrong };

struct Outcome {
  // Taken before the answer is checked.
  Clock::time_point time;
  absl::Status status = {};
  Answer answer = Answer::kUnchecked;
};

using OnOutcome = std::function<void(const Outcome&)>;
// Sends a request that has been built. `on_outcome` runs once, as a Future's callback does.
using Send = std::function<void(const AsyncClient&, OnOutcome on_outcome)>;

// Builds one request, whose reply is to be checked or not. Thread-safe, and must outlive its calls.
using Builder = std::function<Send(Random&, bool check)>;

struct CallKind {
  Builder build;
  // About how much memory a call in flight holds.
  size_t bytes = 0;
};

template <typename T, typename IsRight>
void Watch(const Future<T>& reply, bool check, IsRight is_right, OnOutcome on_outcome) {
  reply.OnDone([check, is_right = std::move(is_right),
                on_outcome = std::move(on_outcome)](const ResultOf<T>& result) {
    Outcome outcome{.time = Clock::now(), .status = result.status()};
    if (check && result.ok()) outcome.answer = is_right(*result) ? Answer::kRight : Answer::kWrong;
    on_outcome(outcome);
  });
}

}  // namespace tensorops::load
