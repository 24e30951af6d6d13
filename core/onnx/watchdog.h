#pragma once

#include "core/onnx/stop_flag.h"
#include "core/runtime/context.h"

namespace tensorops::onnx {

// While it lives, one shared thread sets `stop` within a few milliseconds of the context's deadline
// or cancellation. ONNX Runtime has no callback that could check them on the running thread.
class DeadlineWatch {
 public:
  DeadlineWatch(const OpContext& context, StopFlag& stop);
  ~DeadlineWatch();
  DeadlineWatch(const DeadlineWatch&) = delete;
  DeadlineWatch& operator=(const DeadlineWatch&) = delete;

  void Check() const {
    if (!context_.CheckWanted().ok()) stop_.Set();
  }

 private:
  const OpContext& context_;
  StopFlag& stop_;
};

}  // namespace tensorops::onnx
