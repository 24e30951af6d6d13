#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

namespace tensorops {

class Mutex;

// Has the last word on memory that a Budget has allowed: a server asks its admission control.
class MemoryGate {
 public:
  virtual ~MemoryGate() = default;
  virtual absl::Status Admit(size_t bytes) = 0;
  // Hears of work that allocates nothing, and may stop it.
  virtual absl::Status AnnounceRead(size_t /*bytes*/) { return absl::OkStatus(); }
};

// The bytes that one side of a call may use. A few bytes on the wire can describe a terabyte, so
// whatever a caller can size is charged here before it is allocated. Not thread-safe.
class Budget {
 public:
  // As good as no limit.
  Budget() = default;
  // `gate` may be null, and must otherwise outlive the budget.
  explicit Budget(size_t limit, MemoryGate* gate = nullptr) : limit_(limit), gate_(gate) {}

  // A budget that passes everything on to this one under `mutex`, for use on another thread.
  Budget Share(Mutex& mutex);

  // For `count` items of `bytes_each` that are about to be allocated. Past the limit it fails with
  // TOO_LARGE, naming `field`; else it fails if the gate does.
  absl::Status Charge(std::string_view field, size_t count, size_t bytes_each = 1);

  // For bytes that count towards the limit but are shared rather than allocated.
  absl::Status Count(std::string_view field, size_t count, size_t bytes_each = 1);

  // For a copy that only serves to make a result, which is charged in its turn. It fails as Charge
  // would, but uses up none of the limit.
  absl::Status Borrow(std::string_view field, size_t count, size_t bytes_each = 1) const;

  // For bytes that are about to be read, where they far outweigh what the work allocates. They
  // count towards no limit, but tell the gate how long the work will take.
  absl::Status AnnounceRead(size_t count, size_t bytes_each);

 private:
  size_t limit_ = std::numeric_limits<int64_t>::max();
  size_t used_ = 0;
  MemoryGate* gate_ = nullptr;
  Budget* shared_ = nullptr;
  Mutex* shared_mutex_ = nullptr;
};

}  // namespace tensorops
