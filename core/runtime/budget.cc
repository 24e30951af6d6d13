#include "core/runtime/budget.h"

#include "core/base/status.h"

namespace tensorops {

absl::Status Budget::Count(std::string_view field, size_t count, size_t bytes_each) {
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
  RETURN_IF_ERROR(Count(field, count, bytes_each));
  return gate_ == nullptr ? absl::OkStatus() : gate_->Admit(count * bytes_each);
}

}  // namespace tensorops
