#include "core/maps/redis/monitor.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/replicas.h"

namespace tensorops::redis {
namespace {

constexpr Milliseconds kRefreshPeriod(1000);

std::vector<Exchange> AskAll(const OpContext& context, std::span<const std::shared_ptr<Node>> nodes,
                             const Command& command) {
  std::vector<Exchange> exchanges;
  exchanges.reserve(nodes.size());
  for (const std::shared_ptr<Node>& node : nodes) {
    exchanges.emplace_back(node, Purpose::kProbe).Add(command);
  }
  Exchange::RunAll(context, exchanges);
  return exchanges;
}

absl::StatusOr<const redisReply*> AnswerOf(Exchange& exchange) {
  RETURN_IF_ERROR(exchange.status());
  const redisReply* const reply = exchange.reply(0).get();
  if (!IsError(*reply)) return reply;
  return Error(Reason::kStoreUnavailable, "Redis at {} says {}", exchange.node()->address().text(),
               Quoted(TextOf(*reply)));
}

void AddOnce(std::vector<std::shared_ptr<Node>>& nodes, const std::shared_ptr<Node>& node) {
  if (std::find(nodes.begin(), nodes.end(), node) == nodes.end()) nodes.push_back(node);
}

// A node that is cut off from the rest goes on describing the cluster as it last saw it.
std::shared_ptr<Node> BestInformed(const OpContext& context,
                                   std::span<const std::shared_ptr<Node>> members) {
  std::shared_ptr<Node> best = members.front();
  std::pair<bool, uint64_t> best_rank;
  for (Exchange& exchange : AskAll(context, members, {{"CLUSTER", "INFO"}, kAnySlot})) {
    const absl::StatusOr<const redisReply*> info = AnswerOf(exchange);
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

absl::Status Monitor::Start(const OpContext& context) {
  if (routine_) return absl::OkStatus();
  // The first round finds the other nodes, and the second examines them.
  RETURN_IF_ERROR(Refresh(context));
  RETURN_IF_ERROR(Refresh(context));
  // When a round fails, the nodes' faults say why.
  routine_.emplace("redis-monitor", kRefreshPeriod,
                   [this](const OpContext& turn) { Refresh(turn).IgnoreError(); });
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
  const auto seeds = Resolve(context, options_.address, options_.timeout);
  for (const Address& seed : seeds.value_or(std::vector<Address>())) {
    candidates.push_back(NodeAt(seed));
  }
  const size_t seed_count = candidates.size();
  for (const std::shared_ptr<Node>& node : known_) AddOnce(candidates, node);

  absl::Status failure = seeds.status();
  Nodes members;
  std::shared_ptr<Node> standalone;
  std::vector<Exchange> probes = AskAll(context, candidates, {{"INFO"}, kAnySlot});
  RETURN_IF_ERROR(context.CheckWanted());
  for (size_t i = 0; i < candidates.size(); ++i) {
    const absl::StatusOr<const redisReply*> info = AnswerOf(probes[i]);
    const absl::Status health = info.ok() ? Examine(*candidates[i], **info) : info.status();
    Record(*candidates[i], health);
    if (!health.ok()) {
      if (failure.ok() || absl::IsUnauthenticated(health)) failure = health;
    } else if (InfoField(**info, "cluster_enabled") == "1") {
      members.push_back(candidates[i]);
    } else if (standalone == nullptr && (i < seed_count || !seeds.ok())) {
      standalone = candidates[i];
    }
  }
  ReviewReplicas(context, probes);
  probes.clear();
  for (const std::shared_ptr<Node>& node : candidates) {
    // Behind a proxy, new connections may reach another process than these did.
    if (!node->fault().ok()) node->CloseIdleConnections();
  }

  if (!members.empty()) return LearnSlots(context, members);
  if (standalone == nullptr) return failure;
  Topology topology;
  topology.Assign(0, kSlotCount - 1, standalone);
  Adopt(std::move(topology), {standalone});
  return absl::OkStatus();
}

absl::Status Monitor::Examine(Node& node, const redisReply& info) {
  const std::string_view policy = InfoField(info, "maxmemory_policy");
  // The volatile policies take only keys that expire, and ours never do.
  if (policy.starts_with("allkeys") && InfoField(info, "maxmemory") != "0" &&
      may_evict_.insert(node.address()).second) {
    options_.warn(fmt::format(
        "Redis at {} may evict whole parts of maps, because its maxmemory-policy is {}; set it to "
        "noeviction",
        node.address().text(), Quoted(policy)));
  }
  if (InfoField(info, "cluster_enabled") != "1" && InfoField(info, "role") == "slave") {
    return Error(Reason::kStoreUnavailable, "Redis at {} is a replica, but its primary is needed",
                 node.address().text());
  }
  return absl::OkStatus();
}

void Monitor::Record(Node& node, const absl::Status& health) {
  const bool known = std::any_of(known_.begin(), known_.end(),
                                 [&](const auto& other) { return other.get() == &node; });
  if (known && health.ok() != node.fault().ok()) {
    options_.warn(health.ok() ? fmt::format("Redis at {} is back", node.address().text())
                              : std::string(MessageOf(health)));
  }
  node.set_fault(health);
}

absl::Status Monitor::LearnSlots(const OpContext& context, const Nodes& members) {
  const Nodes informant = {BestInformed(context, members)};
  std::vector<Exchange> exchanges = AskAll(context, informant, {{"CLUSTER", "SLOTS"}, kAnySlot});
  ASSIGN_OR_RETURN(const redisReply* const ranges, AnswerOf(exchanges.front()));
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
      if (address.host.empty()) address.host = informant.front()->address().host;
      const std::shared_ptr<Node> node = NodeAt(address);
      AddOnce(known, node);
      if (i == 2) topology.Assign(parts[0]->integer, parts[1]->integer, node);
    }
  }
  if (known.empty()) {
    return Error(Reason::kStoreUnavailable, "the Redis cluster at {} has assigned no slots",
                 informant.front()->address().text());
  }
  // So that the configured node keeps its connections, whatever the cluster calls it.
  AddOnce(known, members.front());
  Adopt(std::move(topology), std::move(known));
  return absl::OkStatus();
}

void Monitor::Adopt(Topology topology, Nodes known) {
  known_ = std::move(known);
  auto adopted = std::make_shared<const Topology>(std::move(topology));
  Lock lock(mutex_);
  topology_.swap(adopted);
  std::erase_if(nodes_, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace tensorops::redis
