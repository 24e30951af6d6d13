#include "server/calls/placement.h"

#include <algorithm>
#include <optional>

namespace tensorops::server {
namespace {

// The declared work that a transport's thread may do, in nanoseconds. Calls that arrive meanwhile,
// health checks too, may have to wait for it.
constexpr double kInlineWork = 300e3;
// For each thread that shares it, of which only this many are counted on.
constexpr double kInlineWorkIfAlone = 3e6;
constexpr size_t kMostSharingThreads = 2;
// Typed replies are written one element at a time, where packed ones share the result's memory.
constexpr double kTypedReplyFactor = 10;
// Enough to parse a request of any size that is allowed.
constexpr double kWorkOfAnyParse = 4e9;

bool ReadsFromMemory(Call& call) {
  return call.reading() != nullptr && call.reading()->in_memory();
}

}  // namespace

absl::StatusOr<Placement> ChoosePlacement(Call& call, bool alone) {
  const Needs& needs = call.method().needs;
  const bool writes = needs.store == StoreUse::kWrites;
  if (needs.cost == Cost::kNegligible) return Placement::kInline;
  if (needs.cost == Cost::kBulk) return writes ? Placement::kImports : Placement::kExports;
  if (writes) return Placement::kWrites;

  const Backend& backend = call.backend();
  const auto threads = static_cast<double>(std::min(backend.config.threads, kMostSharingThreads));
  const double limit = alone ? kInlineWorkIfAlone * threads : kInlineWork;
  Work work = Work::Unknown();
  if (needs.cost == Cost::kDeclared) {
    ASSIGN_OR_RETURN(work, call.DeclareWork(limit));
    if (call.encoding() == wire::Encoding::kTyped) work.nanoseconds *= kTypedReplyFactor;
  }
  MapReading* const reading = call.reading().get();
  if (needs.store == StoreUse::kReads && backend.config.has_remote_store()) {
    const bool may_be_mirrored = needs.cost == Cost::kDeclared && !call.request().is_parsed() &&
                                 !backend.config.redis_mirror.empty();
    if (may_be_mirrored) return Placement::kParseFirst;
    if (!ReadsFromMemory(call)) return Placement::kRemoteReads;
  }
  if (!work.Within(limit) || backend.device->MayTake(work.offloadable_bytes) ||
      (reading != nullptr && !reading->TryLock())) {
    return Placement::kCompute;
  }
  return work.Within(kInlineWork) ? Placement::kInline : Placement::kInlineWithHelp;
}

absl::StatusOr<Placement> PlaceAfterParsing(Call& call) {
  RETURN_IF_ERROR(call.DeclareWork(kWorkOfAnyParse).status());
  return ReadsFromMemory(call) ? Placement::kCompute : Placement::kRemoteReads;
}

bool MayTranslateInline(size_t reply_bytes) {
  return Translator::kReplyNanoseconds * static_cast<double>(reply_bytes) <= kInlineWork;
}

absl::StatusOr<Action> RunPlaced(Call& call, Placement placement) {
  std::optional<ThreadPool::Guest> guest;
  if (placement == Placement::kInlineWithHelp) guest.emplace(call.backend().compute);
  // A transfer keeps to its own threads, and so to its share of the processors.
  return call.Run(/*parallel=*/placement != Placement::kInline &&
                  call.method().needs.cost != Cost::kBulk);
}

}  // namespace tensorops::server
