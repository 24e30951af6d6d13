#include "server/calls/placement.h"

#include <optional>

namespace tensorops::server {
namespace {

// The declared work that a transport's thread may do, in nanoseconds. Calls that arrive meanwhile,
// health checks too, may have to wait for it.
constexpr double kInlineWork = 300e3;
constexpr double kInlineWorkIfAlone = 3e6;
// Typed replies are written one element at a time, where packed ones share the result's memory.
constexpr double kTypedReplyFactor = 10;

}  // namespace

absl::StatusOr<Placement> ChoosePlacement(Call& call, bool alone) {
  const Needs& needs = call.method().needs;
  const bool writes = needs.store == StoreUse::kWrites;
  if (needs.cost == Cost::kNegligible) return Placement::kInline;
  if (needs.cost == Cost::kBulk) return writes ? Placement::kImports : Placement::kExports;
  if (writes) return Placement::kWrites;

  const double limit = alone ? kInlineWorkIfAlone : kInlineWork;
  Work work = Work::Unknown();
  if (needs.cost == Cost::kDeclared) {
    ASSIGN_OR_RETURN(work, call.DeclareWork(limit));
    if (call.encoding() == wire::Encoding::kTyped) work.nanoseconds *= kTypedReplyFactor;
  }
  const Backend& backend = call.backend();
  MapReading* const reading = call.reading().get();
  if (needs.store == StoreUse::kReads && backend.config.has_remote_store() &&
      (reading == nullptr || !reading->in_memory())) {
    return Placement::kRemoteReads;
  }
  if (!work.Within(limit) || backend.device->MayTake(work.offloadable_bytes) ||
      (reading != nullptr && !reading->TryLock())) {
    return Placement::kCompute;
  }
  return work.Within(kInlineWork) ? Placement::kInline : Placement::kInlineWithHelp;
}

absl::StatusOr<Action> RunPlaced(Call& call, Placement placement) {
  std::optional<ThreadPool::Guest> guest;
  if (placement == Placement::kInlineWithHelp) guest.emplace(call.backend().compute);
  // A transfer keeps to its own threads, and so to its share of the processors.
  return call.Run(/*parallel=*/placement != Placement::kInline &&
                  call.method().needs.cost != Cost::kBulk);
}

}  // namespace tensorops::server
