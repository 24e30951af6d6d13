#pragma once

#include <absl/status/status.h>

#include <span>

#include "core/base/bytes.h"
#include "core/runtime/context.h"

namespace tensorops {

// How much memory one thread moves between checks for cancellation: enough to be worth waking it.
constexpr size_t kBytesPerPiece = 512 * kKiB;

// One of a list of copies. Its size is its `end` less that of the one before it.
struct Copy {
  const char* from;
  char* to;
  size_t end;
};

// Shares the bytes evenly among threads, however they are divided among the copies. Fails if the
// call is cancelled.
absl::Status RunCopies(const OpContext& context, std::span<const Copy> copies);

}  // namespace tensorops
