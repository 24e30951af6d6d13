#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

namespace tensorops {

// The result of a call that returns a T.
template <typename T>
using ResultOf = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

// Nothing in this namespace is part of the API.
namespace client_internal {

class Reply;

class PendingCall {
 public:
  virtual ~PendingCall() = default;
  virtual const Reply& Wait() = 0;
  virtual void OnDone(std::function<void(const Reply&)> callback) = 0;
  virtual void Cancel() = 0;
};

}  // namespace client_internal

// A call in flight. It runs to its end even if the Future and its Client are destroyed.
// Copies refer to the same call. Thread-safe.
template <typename T>
class Future {
 public:
  // Waits for the result. Not for use in an OnDone callback, which would wait for itself.
  ResultOf<T> Get() const { return decode_(call_->Wait()); }

  // Runs `callback` once with the result: on this thread if the call has ended, and otherwise on
  // the thread that serves all of the client's asynchronous calls, which it should not block.
  void OnDone(std::function<void(ResultOf<T>)> callback) const {
    call_->OnDone([decode = decode_, callback = std::move(callback)](
                      const client_internal::Reply& reply) { callback(decode(reply)); });
  }

  // Ends the call with CANCELLED, unless it ends first. A cancelled write may still take effect.
  void Cancel() const { call_->Cancel(); }

 private:
  template <bool>
  friend class Calls;
  friend class AsyncClient;
  using Decode = std::function<ResultOf<T>(const client_internal::Reply&)>;

  Future(std::shared_ptr<client_internal::PendingCall> call, Decode decode)
      : call_(std::move(call)), decode_(std::move(decode)) {}

  std::shared_ptr<client_internal::PendingCall> call_;
  Decode decode_;
};

}  // namespace tensorops
