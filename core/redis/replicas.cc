#include "core/redis/replicas.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// The state of a wait for one primary's replicas.
struct ReplicaWait {
  Exchange* exchange;
  // As ConfirmedOffset last gave it.
  uint64_t offset = 0;
  // The positions of the latest replies to INFO and WAIT.
  size_t info = 0;
  size_t wait = 0;
};

// How far the furthest replica in service has got, or zero if there is none. A replica's field is
// `slaveN:ip=...,port=...,state=online,offset=N,lag=N`.
uint64_t ConfirmedOffset(const redisReply& info) {
  constexpr std::string_view kOnline = "state=online,offset=";
  if (InfoField(info, "role") != "master") return 0;
  uint64_t furthest = 0;
  std::string_view rest = TextOf(info);
  for (size_t at = 0; (at = rest.find(kOnline)) != std::string_view::npos;) {
    rest.remove_prefix(at + kOnline.size());
    furthest = std::max(furthest, NumberIn(rest));
  }
  return furthest;
}

absl::Status Refused(const Node& node, std::string_view command, const redisReply& error) {
  return Error(Reason::kStoreUnavailable,
               "Redis at {} has to allow {} for writes to reach its replicas, but says {}",
               node.address().text(), command, Quoted(TextOf(error)));
}

absl::Status RunExchanges(const OpContext& context, std::span<Exchange> exchanges) {
  Exchange::RunAll(context, exchanges);
  for (const Exchange& exchange : exchanges) RETURN_IF_ERROR(exchange.status());
  return absl::OkStatus();
}

// Whether a write fails unless a replica confirms it, even if none is in service.
bool MustConfirm(const Node& node, Ack ack) { return ack == Ack::kReplica && node.needs_replica(); }

// Whether to wait again, after a WAIT that no replica confirmed and a fresh INFO.
absl::StatusOr<bool> IsCatchingUp(ReplicaWait& primary, Ack ack) {
  Node& node = *primary.exchange->node();
  const redisReply& info = *primary.exchange->reply(primary.info);
  const redisReply& answer = *primary.exchange->reply(primary.wait);
  if (InfoField(info, "role") != "master") {
    return Error(Reason::kStoreUnavailable,
                 "Redis at {} ceased to be a primary before a replica confirmed the write",
                 node.address().text());
  }
  const uint64_t before = std::exchange(primary.offset, ConfirmedOffset(info));
  if (primary.offset == 0 && !MustConfirm(node, ack)) return false;
  if (!IsError(answer) && primary.offset != before) return true;
  const absl::Status fault =
      IsError(answer) ? Refused(node, "WAIT", answer)
                      : Error(Reason::kStoreUnavailable,
                              "no replica of Redis at {} confirms writes", node.address().text());
  node.set_replica_fault({fault, IsError(answer) ? 0 : primary.offset});
  if (ack == Ack::kReplica) return fault;
  return false;
}

}  // namespace

absl::Status RunAndConfirm(const OpContext& context, std::span<Exchange> exchanges, Ack ack,
                           const ClientOptions& options) {
  if (ack == Ack::kPrimary) return RunExchanges(context, exchanges);
  const Command info({"INFO", "replication"}, kAnySlot);
  // Short enough for the node's answer to come before it counts as down. Zero would be for ever.
  const Command wait({"WAIT", "1", std::to_string(options.timeout.count() / 2 + 1)}, kAnySlot);

  std::vector<ReplicaWait> primaries;
  primaries.reserve(exchanges.size());
  for (Exchange& exchange : exchanges) {
    if (ack == Ack::kReplica) RETURN_IF_ERROR(exchange.node()->replica_fault().status);
    primaries.push_back({.exchange = &exchange, .info = exchange.Add(info)});
  }
  RETURN_IF_ERROR(RunExchanges(context, exchanges));
  for (ReplicaWait& primary : primaries) {
    const redisReply& answer = *primary.exchange->reply(primary.info);
    if (IsError(answer)) return Refused(*primary.exchange->node(), "INFO", answer);
    primary.offset = ConfirmedOffset(answer);
  }
  std::erase_if(primaries, [&](const ReplicaWait& primary) {
    return primary.offset == 0 && !MustConfirm(*primary.exchange->node(), ack);
  });

  while (!primaries.empty()) {
    // WAIT covers the writes of its own connection, and all that the node took before them.
    for (ReplicaWait& primary : primaries) primary.wait = primary.exchange->Add(wait);
    RETURN_IF_ERROR(RunExchanges(context, exchanges));
    std::erase_if(primaries, [](const ReplicaWait& primary) {
      return primary.exchange->reply(primary.wait)->integer > 0;
    });
    if (primaries.empty()) break;

    for (ReplicaWait& primary : primaries) primary.info = primary.exchange->Add(info);
    RETURN_IF_ERROR(RunExchanges(context, exchanges));
    std::vector<ReplicaWait> behind;
    for (ReplicaWait& primary : primaries) {
      ASSIGN_OR_RETURN(const bool catching_up, IsCatchingUp(primary, ack));
      if (catching_up) behind.push_back(primary);
    }
    primaries = std::move(behind);
  }
  return absl::OkStatus();
}

absl::Status CheckDurability(const Address& primary, const redisReply& info) {
  const std::string_view policy = InfoField(info, "maxmemory_policy");
  // The volatile policies take only keys that expire.
  if (policy.starts_with("allkeys") && InfoField(info, "maxmemory") != "0") {
    return Error(Reason::kStoreUnavailable,
                 "Redis at {} may evict any key, because its maxmemory-policy is {}; set that to "
                 "noeviction (--redis-allow-volatile accepts the risk)",
                 primary.text(), Quoted(policy));
  }
  // A replica that has yet to report counts, since a new one reports nothing until the first write.
  if (HasAppendOnlyFile(info) || TextOf(info).find("state=online") != std::string_view::npos) {
    return absl::OkStatus();
  }
  return Error(Reason::kStoreUnavailable,
               "Redis at {} has neither an append-only file nor a replica, so a restart would undo "
               "writes; set its appendonly to yes, or give it a replica (--redis-allow-volatile "
               "accepts the risk)",
               primary.text());
}

void UpdateReplicaFaults(const OpContext& context, std::span<Exchange> probes) {
  // This WAIT asks for no replica, and so only shows whether the command is allowed.
  const Command trial({"WAIT", "0", "1"}, kAnySlot);
  std::vector<ReplicaWait> primaries;
  for (Exchange& probe : probes) {
    if (!probe.status().ok()) continue;
    if (const uint64_t offset = ConfirmedOffset(*probe.reply(0)); offset != 0) {
      primaries.push_back({.exchange = &probe, .offset = offset, .wait = probe.Add(trial)});
    } else if (!probe.node()->needs_replica()) {
      probe.node()->set_replica_fault({});
    }
  }
  Exchange::RunAll(context, probes);
  for (const ReplicaWait& primary : primaries) {
    if (!primary.exchange->status().ok()) continue;
    Node& node = *primary.exchange->node();
    if (const redisReply& answer = *primary.exchange->reply(primary.wait); IsError(answer)) {
      node.set_replica_fault({Refused(node, "WAIT", answer)});
    } else if (const Node::ReplicaFault fault = node.replica_fault();
               !fault.status.ok() && fault.offset != primary.offset) {
      node.set_replica_fault({});
    }
  }
}

}  // namespace tensorops::redis
