#pragma once

#include <absl/container/inlined_vector.h>

#include <memory>
#include <string_view>

namespace tensorops::wire {

// A request field that changes the answer has a number from here up. A server refuses such a field
// if it does not know it, so no caller takes a wrong answer for a right one.
constexpr int kFirstCheckedField = 100;

// One message as it came off the wire. Any thread may drop it.
struct ReceivedBytes {
  absl::InlinedVector<std::string_view, 2> pieces;
  size_t size = 0;
  std::shared_ptr<const void> owner = {};
};

}  // namespace tensorops::wire
