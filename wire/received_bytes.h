#pragma once

#include <absl/container/inlined_vector.h>

#include <memory>
#include <string_view>

namespace tensorops::wire {

// A request field that is newer than the first release, and changes the answer, has a number from
// here up. That release ignores fields that it does not know. Later servers refuse such a field if
// they do not know it, and confirm it if they do, so no caller takes a wrong answer for a right
// one.
constexpr int kFirstCheckedField = 100;

// One message as it came off the wire. Any thread may drop it.
struct ReceivedBytes {
  absl::InlinedVector<std::string_view, 2> pieces;
  size_t size = 0;
  std::shared_ptr<const void> owner = {};
};

}  // namespace tensorops::wire
