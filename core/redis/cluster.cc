#include "core/redis/cluster.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// A slot that has moved and is moving again takes this many redirects. More mean that the nodes
// disagree, so later ones are followed after a pause.
constexpr int kImmediateRedirects = 3;

}  // namespace

// A command that has yet to run, and where to send it.
struct Cluster::PendingCommand {
  size_t index;
  std::shared_ptr<Node> node;
  // Whether the node is only importing the slot, and so needs ASKING first.
  bool asking = false;
};

absl::Status Cluster::Run(const OpContext& context, std::span<const Command> commands, Ack ack,
                          std::vector<Reply>& replies) {
  replies.clear();
  replies.resize(commands.size());
  absl::Status status = Route(context, commands, ack, replies);
  // Our caller's own credentials are not at fault.
  if (absl::IsUnauthenticated(status)) {
    status = MakeStatus(Reason::kStoreUnavailable, MessageOf(status));
  }
  if (absl::IsUnavailable(status)) monitor_.RefreshSoon();
  return status;
}

absl::StatusOr<std::vector<Reply>> Cluster::RunAll(const OpContext& context,
                                                   std::span<const Command> commands, Ack ack) {
  std::vector<Reply> replies;
  RETURN_IF_ERROR(Run(context, commands, ack, replies));
  return replies;
}

absl::StatusOr<Reply> Cluster::RunOne(const OpContext& context, const Command& command, Ack ack) {
  ASSIGN_OR_RETURN(std::vector<Reply> replies, RunAll(context, {&command, 1}, ack));
  return std::move(replies.front());
}

absl::Status Cluster::CheckDurable() {
  if (options_.allow_volatile) return absl::OkStatus();
  const absl::Status fault = monitor_.topology()->durability_fault();
  if (!fault.ok()) monitor_.RefreshSoon();
  return WithContext("nothing was changed", fault);
}

void Cluster::NoteKeySize(std::string_view owner, size_t bytes) {
  if (bytes <= options_.movable_bytes || has_large_key_.exchange(true)) return;
  options_.warn(
      fmt::format("{} has a Redis key of about {} bytes, and ElastiCache does not reshard a "
                  "slot with one of over {}; if that matters here, split it",
                  owner, bytes, options_.movable_bytes));
}

absl::Status Cluster::Route(const OpContext& context, std::span<const Command> commands, Ack ack,
                            std::vector<Reply>& replies) {
  const std::shared_ptr<const Topology> topology = monitor_.topology();
  std::vector<PendingCommand> pending;
  pending.reserve(commands.size());
  for (size_t i = 0; i < commands.size(); ++i) {
    pending.push_back({i, topology->OwnerOf(commands[i].slot())});
    if (pending.back().node == nullptr) {
      return Error(Reason::kStoreUnavailable, "no Redis node serves slot {}", commands[i].slot());
    }
  }

  absl::Status full;
  Clock::time_point give_up;
  for (int round = 0; !pending.empty(); ++round) {
    if (round <= kImmediateRedirects) {
      give_up = Clock::now() + options_.timeout;
    } else if (Clock::now() > give_up) {
      return Error(Reason::kStoreUnavailable, "the Redis nodes disagree on who serves slot {}",
                   commands[pending.front().index].slot());
    }
    if (round >= kImmediateRedirects) RETURN_IF_ERROR(Pause(context, kWaitSlice));
    RETURN_IF_ERROR(Deliver(context, commands, pending, ack, replies));

    std::vector<PendingCommand> redirected;
    for (PendingCommand& command : pending) {
      if (!IsError(*replies[command.index])) continue;
      const Reply refusal = std::move(replies[command.index]);
      const std::string_view error = TextOf(*refusal);
      if (Redirect(command, error)) {
        redirected.push_back(std::move(command));
      } else if (error.find("OOM command not allowed") != std::string_view::npos) {
        full = Error(Reason::kStoreFull, "Redis at {} has reached its maxmemory",
                     command.node->address().text());
      } else {
        return Error(Reason::kStoreUnavailable, "Redis at {} says {}",
                     command.node->address().text(), Quoted(error));
      }
    }
    pending = std::move(redirected);
  }
  return full;
}

absl::Status Cluster::Deliver(const OpContext& context, std::span<const Command> commands,
                              std::span<const PendingCommand> pending, Ack ack,
                              std::vector<Reply>& replies) const {
  struct ReplyIndex {
    size_t exchange;
    size_t position;
  };
  std::vector<Exchange> exchanges;
  std::vector<ReplyIndex> indexes;
  indexes.reserve(pending.size());
  for (const PendingCommand& command : pending) {
    size_t i = 0;
    while (i < exchanges.size() && exchanges[i].node() != command.node) ++i;
    if (i == exchanges.size()) {
      RETURN_IF_ERROR(command.node->fault());
      exchanges.emplace_back(command.node,
                             ack == Ack::kPrimary ? Purpose::kCall : Purpose::kConfirmedWrite);
    }
    if (command.asking) exchanges[i].Add({{"ASKING"}, kAnySlot});
    indexes.push_back({i, exchanges[i].Add(commands[command.index])});
  }
  RETURN_IF_ERROR(RunAndConfirm(context, exchanges, ack, options_));
  for (size_t i = 0; i < pending.size(); ++i) {
    replies[pending[i].index] =
        std::move(exchanges[indexes[i].exchange].reply(indexes[i].position));
  }
  return absl::OkStatus();
}

// The errors are `MOVED SLOT HOST:PORT`, `ASK SLOT HOST:PORT` and `TRYAGAIN ...`.
bool Cluster::Redirect(PendingCommand& command, std::string_view error) {
  if (error.starts_with("TRYAGAIN")) return true;
  const bool moved = error.starts_with("MOVED ");
  if (!moved && !error.starts_with("ASK ")) return false;
  std::optional<Address> target = Address::Parse(error.substr(error.rfind(' ') + 1));
  if (!target) return false;
  if (target->host.empty()) target->host = command.node->address().host;
  command.node = monitor_.NodeAt(*target);
  command.asking = !moved;
  if (moved) monitor_.RefreshSoon();
  return true;
}

}  // namespace tensorops::redis
