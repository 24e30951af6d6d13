#include "core/redis/monitor.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/redis/replicas.h"

namespace tensorops::redis {
namespace {

constexpr Milliseconds kRefreshPeriod(1000);

std::vector<Exchange> SendToAll(const OpContext& context,
                                std::span<const std::shared_ptr<Node>> nodes,
                                const Command& command) {
  std::vector<Exchange> exchanges;
  exchanges.reserve(nodes.size());
  for (const std::shared_ptr<Node>& node : nodes) {
    exchanges.emplace_back(node, Purpose::kProbe).Add(command);
  }
  Exchange::RunAll(context, exchanges);
  return exchanges;
}

absl::StatusOr<const redisReply*> ReplyOf(Exchange& exchange) {
  RETURN_IF_ERROR(exchange.status());
  const redisReply* const reply = exchange.reply(0).get();
  if (!IsError(*reply)) return reply;
  return Error(Reason::kStoreUnavailable, "Redis at {} says {}", exchange.node()->address().text(),
               Quoted(TextOf(*reply)));
}

void AddOnce(std::vector<std::shared_ptr<Node>>& nodes, const std::shared_ptr<Node>& node) {
  if (std::find(nodes.begin(), nodes.end(), node) == nodes.end()) nodes.push_back(node);
}

NodeState NodeStateOf(const Node& node, const redisReply& info) {
  return {
      node.address(),
      InfoField(info, "role") == "slave" ? NodeState::Role::kReplica : NodeState::Role::kPrimary,
      std::string(InfoField(info, "run_id")), std::string(InfoField(info, "master_replid")),
      std::string(InfoField(info, "master_replid2"))};
}

// A node that is cut off from the rest goes on describing the cluster as it last saw it.
std::shared_ptr<Node> MostCurrentMember(const OpContext& context,
                                        std::span<const std::shared_ptr<Node>> members) {
  std::shared_ptr<Node> best = members.front();
  std::pair<bool, uint64_t> best_rank;
  for (Exchange& exchange : SendToAll(context, members, {{"CLUSTER", "INFO"}, kAnySlot})) {
    const absl::StatusOr<const redisReply*> info = ReplyOf(exchange);
    if (!info.ok()) continue;
    const std::pair rank(InfoField(**info, "cluster_state") == "ok",
                         NumberIn(InfoField(**info, "cluster_current_epoch")));
    if (rank <= best_rank) continue;
    best = exchange.node();
    best_rank = rank;
  }
  return best;
}

}  // namespace

std::shared_ptr<Node> Topology::OwnerOf(size_t slot) const {
  const auto range = ranges_.lower_bound(slot);
  return range == ranges_.end() || slot < range->second.first_slot ? nullptr : range->second.node;
}

absl::Status Topology::durability_fault() const {
  for (const auto& [last_slot, range] : ranges_) RETURN_IF_ERROR(range.node->durability_fault());
  return absl::OkStatus();
}

absl::Status Monitor::Start(const OpContext& context) {
  if (task_) return absl::OkStatus();
  // The first round finds the other nodes, and the second examines them.
  RETURN_IF_ERROR(Refresh(context));
  RETURN_IF_ERROR(Refresh(context));
  // When a round fails, the nodes' faults say why.
  task_.emplace("redis-monitor", kRefreshPeriod,
                [this](const OpContext& round) { Refresh(round).IgnoreError(); });
  return absl::OkStatus();
}

std::shared_ptr<const Topology> Monitor::topology() const {
  Lock lock(mutex_);
  return topology_;
}

std::shared_ptr<Node> Monitor::NodeAt(const Address& address) {
  Lock lock(mutex_);
  std::shared_ptr<Node> node = nodes_[address].lock();
  if (node == nullptr) nodes_[address] = node = std::make_shared<Node>(address, options_);
  return node;
}

absl::Status Monitor::Refresh(const OpContext& context) {
  // The configured name comes first, so that pointing it at another primary moves us there.
  Nodes candidates;
  const absl::StatusOr<std::vector<Address>> seeds =
      options_.resolve ? absl::StatusOr<std::vector<Address>>(options_.resolve())
                       : Resolve(context, options_.address, options_.timeout);
  for (const Address& seed : seeds.value_or(std::vector<Address>())) {
    candidates.push_back(NodeAt(seed));
  }
  for (const std::shared_ptr<Node>& node : known_) AddOnce(candidates, node);

  absl::Status failure = seeds.status();
  Nodes members;
  std::vector<absl::Status> health;
  std::vector<NodeState> states;
  std::vector<Exchange> probes = SendToAll(context, candidates, {{"INFO"}, kAnySlot});
  RETURN_IF_ERROR(context.CheckWanted());
  for (Exchange& probe : probes) {
    Node& node = *probe.node();
    const absl::StatusOr<const redisReply*> info = ReplyOf(probe);
    health.push_back(info.ok() ? UpdateFromInfo(node, **info) : info.status());
    states.push_back(info.ok() ? NodeStateOf(node, **info) : NodeState{node.address()});
    if (info.ok() && InfoField(**info, "cluster_enabled") == "1") members.push_back(probe.node());
    if (failure.ok() || absl::IsUnauthenticated(health.back())) failure = health.back();
  }
  UpdateReplicaFaults(context, probes);
  probes.clear();

  if (seeds.ok()) states.resize(seeds->size());
  const bool has_primary = members.empty() && std::ranges::count(states, NodeState::Role::kPrimary,
                                                                 &NodeState::role) != 0;
  absl::StatusOr<size_t> primary = size_t{0};
  if (has_primary) primary = SelectPrimary(states);
  for (size_t i = 0; i < candidates.size(); ++i) {
    health[i].Update(primary.status());
    SetHealth(*candidates[i], health[i]);
    // Behind a proxy, new connections may reach another process than these did.
    if (!health[i].ok()) candidates[i]->CloseIdleConnections();
  }

  if (!members.empty()) return LoadSlots(context, members);
  if (!has_primary) return failure;
  RETURN_IF_ERROR(primary.status());
  Topology topology;
  topology.Assign(0, kSlotCount - 1, candidates[*primary]);
  SetTopology(std::move(topology), {candidates[*primary]});
  return absl::OkStatus();
}

absl::Status Monitor::UpdateFromInfo(Node& node, const redisReply& info) {
  if (InfoField(info, "role") != "slave") {
    node.set_needs_replica(!options_.allow_volatile && !HasAppendOnlyFile(info));
    node.set_durability_fault(CheckDurability(node.address(), info));
    return absl::OkStatus();
  }
  node.set_needs_replica(false);
  if (InfoField(info, "cluster_enabled") == "1") return absl::OkStatus();
  return Error(Reason::kStoreUnavailable, "Redis at {} is a replica, but its primary is needed",
               node.address().text());
}

absl::StatusOr<size_t> Monitor::SelectPrimary(std::span<const NodeState> seeds) {
  absl::StatusOr<size_t> index = selector_.Select(seeds);
  // Until there is a topology, the caller of Start reports the failure.
  if (std::exchange(selection_fault_, index.status()) != index.status() && !index.ok() &&
      !known_.empty()) {
    options_.warn(fmt::format("refusing calls: {}", MessageOf(index.status())));
  }
  return index;
}

void Monitor::SetHealth(Node& node, const absl::Status& health) {
  const bool known = std::any_of(known_.begin(), known_.end(),
                                 [&](const auto& other) { return other.get() == &node; });
  if (known && health.ok() != node.fault().ok()) {
    options_.warn(health.ok() ? fmt::format("Redis at {} is back", node.address().text())
                              : std::string(MessageOf(health)));
  }
  node.set_fault(health);
}

absl::Status Monitor::LoadSlots(const OpContext& context, const Nodes& members) {
  const Nodes source = {MostCurrentMember(context, members)};
  std::vector<Exchange> exchanges = SendToAll(context, source, {{"CLUSTER", "SLOTS"}, kAnySlot});
  ASSIGN_OR_RETURN(const redisReply* const ranges, ReplyOf(exchanges.front()));
  Topology topology;
  Nodes known;
  // Each range is a first slot, a last slot, a primary and its replicas.
  for (const redisReply* range : ElementsOf(*ranges)) {
    const auto parts = ElementsOf(*range);
    for (size_t i = 2; i < parts.size(); ++i) {
      const auto endpoint = ElementsOf(*parts[i]);
      if (endpoint.size() < 2) continue;
      Address address{std::string(TextOf(*endpoint[0])),
                      static_cast<uint16_t>(endpoint[1]->integer)};
      if (address.host.empty()) address.host = source.front()->address().host;
      const std::shared_ptr<Node> node = NodeAt(address);
      AddOnce(known, node);
      if (i == 2) topology.Assign(parts[0]->integer, parts[1]->integer, node);
    }
  }
  if (known.empty()) {
    return Error(Reason::kStoreUnavailable, "the Redis cluster at {} has assigned no slots",
                 source.front()->address().text());
  }
  // The configured node keeps its connections, whatever the cluster calls it.
  AddOnce(known, members.front());
  SetTopology(std::move(topology), std::move(known));
  return absl::OkStatus();
}

void Monitor::SetTopology(Topology topology, Nodes known) {
  known_ = std::move(known);
  auto adopted = std::make_shared<const Topology>(std::move(topology));
  Lock lock(mutex_);
  topology_.swap(adopted);
  std::erase_if(nodes_, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace tensorops::redis
