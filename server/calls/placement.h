#pragma once

#include <absl/status/statusor.h>

#include "server/calls/call.h"

namespace tensorops::server {

// The threads that run a call's handler for one message.
enum class Placement {
  // The one that the message arrived on, since a hand-off would cost more than the work.
  kInline,
  // The same, with the compute pool's help in its kernels.
  kInlineWithHelp,
  kCompute,
  // The request is too large to parse here, and only its maps can tell whether mirrors will serve
  // it.
  // Call PlaceAfterParsing on the compute pool.
  kParseFirst,
  // Those of these four may wait for the store.
  kRemoteReads,
  kWrites,
  kExports,
  kImports,
};

// Decides once, for the message that the call has received or for its continuing. `alone` tells
// that the server has no other call, so that this thread may be spared for a little longer. It
// fails if declaring the work does. For either kind of inline placement, Run must follow on this
// thread.
absl::StatusOr<Placement> ChoosePlacement(Call& call, bool alone);

// For kParseFirst. Gives kCompute or kRemoteReads, and keeps what it has parsed.
absl::StatusOr<Placement> PlaceAfterParsing(Call& call);

// For Call::Translate, after a handler that ran inline: whether it may follow on that thread.
bool MayTranslateInline(size_t reply_bytes);

// Call::Run, on a thread of that placement.
absl::StatusOr<Action> RunPlaced(Call& call, Placement placement);

}  // namespace tensorops::server
