#pragma once

#include <csignal>

#include "core/onnx/stop_flag.h"

namespace tensorops::onnx {

// ONNX Runtime divides integers unchecked, and x86 answers a zero divisor, or the lowest integer
// over -1, with SIGFPE. While a trap lives, such a division on its thread gives zero and sets
// `stop`. Anywhere else the signal still ends the process.
class DivisionTrap {
 public:
  explicit DivisionTrap(StopFlag& stop);
  ~DivisionTrap();
  DivisionTrap(const DivisionTrap&) = delete;
  DivisionTrap& operator=(const DivisionTrap&) = delete;

  bool caught() const { return caught_ != 0; }

 private:
  static void OnSignal(int signal, siginfo_t* info, void* context);

  StopFlag& stop_;
  volatile std::sig_atomic_t caught_ = 0;
};

}  // namespace tensorops::onnx
