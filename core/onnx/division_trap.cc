#include "core/onnx/division_trap.h"

#include <ucontext.h>

#include <cstdint>

namespace tensorops::onnx {
namespace {

constinit thread_local DivisionTrap* current_trap = nullptr;

#ifdef __x86_64__
// Moves past a DIV or IDIV instruction, with zero as its quotient and its remainder. Its encoding
// is prefixes, the opcode F6 or F7, a ModRM byte, and then maybe a SIB byte and a displacement.
bool SkipDivision(mcontext_t& machine) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the register holds an address.
  const auto* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  bool is_16_bit = false;
  for (; *code != 0xF6 && *code != 0xF7; ++code) is_16_bit |= *code == 0x66;
  const bool is_8_bit = *code++ == 0xF6;
  const int mode = *code >> 6;
  int base = *code++ & 7;
  if (mode != 3 && base == 4) base = *code++ & 7;
  if (mode == 1) code += 1;
  if (mode == 2 || (mode == 0 && base == 5)) code += 4;

  const greg_t kept_bits = is_8_bit || is_16_bit ? ~greg_t{0xFFFF} : 0;
  machine.gregs[REG_RAX] &= kept_bits;
  if (!is_8_bit) machine.gregs[REG_RDX] &= kept_bits;
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(code);
  return true;
}
#else
bool SkipDivision(mcontext_t&) { return false; }
#endif

}  // namespace

DivisionTrap::DivisionTrap(StopFlag& stop) : stop_(stop) {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = OnSignal;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGFPE, &action, nullptr);
  }();
  current_trap = this;
}

DivisionTrap::~DivisionTrap() { current_trap = nullptr; }

void DivisionTrap::OnSignal(int signal, siginfo_t* info, void* context) {
  if (current_trap != nullptr && info->si_code == FPE_INTDIV &&
      SkipDivision(static_cast<ucontext_t*>(context)->uc_mcontext)) {
    current_trap->caught_ = 1;
    current_trap->stop_.Set();
    return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace tensorops::onnx
