#include "core/runtime/budget.h"

#include "core/base/mutex.h"
#include "core/base/status.h"

namespace tensorops {

Budget Budget::Share(Mutex& mutex) {
  Budget share;
  share.shared_ = this;
  share.shared_mutex_ = &mutex;
  return share;
}

absl::Status Budget::Count(std::string_view field, size_t count, size_t bytes_each) {
  if (shared_ != nullptr) {
    Lock lock(*shared_mutex_);
    return shared_->Count(field, count, bytes_each);
  }
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) || bytes > limit_ - used_) {
    return Error(Reason::kTooLarge,
                 "{} needs {:.0f} bytes, but {} are left of the call's limit of {} "
                 "(--max-message-bytes); send smaller batches",
                 field, static_cast<double>(count) * static_cast<double>(bytes_each),
                 limit_ - used_, limit_);
  }
  used_ += bytes;
  return absl::OkStatus();
}

absl::Status Budget::Charge(std::string_view field, size_t count, size_t bytes_each) {
  if (shared_ != nullptr) {
    Lock lock(*shared_mutex_);
    return shared_->Charge(field, count, bytes_each);
  }
  RETURN_IF_ERROR(Count(field, count, bytes_each));
  return gate_ == nullptr ? absl::OkStatus() : gate_->Admit(count * bytes_each);
}

absl::Status Budget::Borrow(std::string_view field, size_t count, size_t bytes_each) const {
  if (shared_ != nullptr) {
    Lock lock(*shared_mutex_);
    return shared_->Borrow(field, count, bytes_each);
  }
  return Budget(*this).Charge(field, count, bytes_each);
}

absl::Status Budget::AnnounceRead(size_t count, size_t bytes_each) {
  if (shared_ != nullptr) {
    Lock lock(*shared_mutex_);
    return shared_->AnnounceRead(count, bytes_each);
  }
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes)) bytes = std::numeric_limits<size_t>::max();
  return gate_ == nullptr ? absl::OkStatus() : gate_->AnnounceRead(bytes);
}

}  // namespace tensorops
