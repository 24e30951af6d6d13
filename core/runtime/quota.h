#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace tensorops {

// An amount (of bytes, or of calls) that threads share. Reservations draw on it. Thread-safe.
class Quota {
 public:
  explicit Quota(size_t limit) : limit_(limit) {}

  size_t limit() const { return limit_; }
  size_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class Reservation;
  const size_t limit_;
  std::atomic<size_t> used_ = 0;
};

// A part of a Quota, given back on destruction. The quota must outlive it. Not thread-safe.
class Reservation {
 public:
  explicit Reservation(Quota& quota) : quota_(&quota) {}
  Reservation(Reservation&& other) noexcept
      : quota_(other.quota_), size_(std::exchange(other.size_, 0)) {}
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() { Resize(0); }

  // False, with nothing taken, if the quota lacks `amount`. Growing by zero always works.
  [[nodiscard]] bool TryGrow(size_t amount) {
    if (amount == 0) return true;
    size_t used = quota_->used();
    do {
      if (used > quota_->limit_ || amount > quota_->limit_ - used) return false;
    } while (!quota_->used_.compare_exchange_weak(used, used + amount, std::memory_order_relaxed));
    size_ += amount;
    return true;
  }

  // Records what is already in use, even if that overdraws the quota.
  void Resize(size_t size) {
    if (size != size_) quota_->used_.fetch_add(size - size_, std::memory_order_relaxed);
    size_ = size;
  }

  size_t size() const { return size_; }
  Quota& quota() const { return *quota_; }

 private:
  Quota* quota_;
  size_t size_ = 0;
};

}  // namespace tensorops
