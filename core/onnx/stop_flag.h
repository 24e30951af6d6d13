#pragma once

#include <atomic>
#include <functional>
#include <utility>

namespace tensorops::onnx {

// Asks one load or run to end, which ONNX Runtime does before its next operator. Thread-safe.
class StopFlag {
 public:
  // `tell_runtime` is called at most once, on any thread or in a signal handler.
  explicit StopFlag(std::function<void()> tell_runtime) : tell_runtime_(std::move(tell_runtime)) {}

  void Set() {
    if (!is_set_.exchange(true)) tell_runtime_();
  }
  bool is_set() const { return is_set_.load(std::memory_order_relaxed); }

 private:
  const std::function<void()> tell_runtime_;
  std::atomic<bool> is_set_ = false;
};

}  // namespace tensorops::onnx
