#include "server/calls/call.h"

#include <limits>
#include <utility>

namespace tensorops::server {
namespace {

// Anyone may call an open method, so it gets no more than a service's name needs.
constexpr size_t kOpenRequestBytes = 4 * kKiB;

}  // namespace

Call::Call(Backend& backend, const Method& method, Caller caller)
    : backend_(backend),
      method_(method),
      caller_(std::move(caller)),
      handler_(method.new_handler()),
      memory_(backend, method.needs, caller_.peer) {}

absl::Status Call::Receive(wire::ReceivedBytes bytes) {
  const bool open = method_.needs.role == Role::kNone;
  const size_t limit = open ? kOpenRequestBytes : backend_.config.max_message_bytes;
  if (bytes.size > limit) {
    return Error(Reason::kTooLarge, "the request has {} bytes, but the limit is {}{}", bytes.size,
                 limit, open ? "" : " (--max-message-bytes); send smaller batches");
  }
  RETURN_IF_ERROR(memory_.Admit(bytes.size));
  request_.emplace(std::move(bytes), memory_, backend_.config.max_message_bytes,
                   caller_.translator);
  return absl::OkStatus();
}

absl::StatusOr<Work> Call::DeclareWork(double limit) {
  RETURN_IF_ERROR(cancellation_.Check());
  ASSIGN_OR_RETURN(Work work, handler_->DeclareWork(*this, limit));
  return work += request_->work_of_parsing();
}

absl::StatusOr<Action> Call::Run(bool parallel) {
  const size_t limit = backend_.config.max_message_bytes;
  context_ =
      OpContext(parallel ? &backend_.compute : nullptr, Budget(limit, &memory_), &cancellation_);
  context_.set_offload(backend_.device.get());
  reply_budget_ = Budget(limit, &memory_);

  absl::StatusOr<Action> action = [&]() -> absl::StatusOr<Action> {
    RETURN_IF_ERROR(cancellation_.Check());
    return request_ ? handler_->OnRequest(*this) : handler_->OnContinue(*this);
  }();
  decoder_.reset();
  reading_.reset();
  request_.reset();
  return action;
}

absl::StatusOr<wire::MessageWriter> Call::Translate(wire::MessageWriter reply) {
  Budget budget(backend_.config.max_message_bytes, &memory_);
  return caller_.translator->FromReply(AsReceived(std::move(reply)), budget);
}

void Call::ReleaseMemory() {
  reading_.reset();
  request_.reset();
  memory_.ReleaseAll();
}

absl::StatusOr<const google::protobuf::Message*> Call::Parse(const google::protobuf::Message& type,
                                                             wire::ShortLists short_lists) {
  ASSIGN_OR_RETURN(const google::protobuf::Message* const message, request_->Parse(type));
  decoder_.emplace(request_->parsed(), short_lists,
                   Budget(backend_.config.max_message_bytes, &memory_));
  return message;
}

absl::Status Call::BeginReading(std::vector<std::string> names) {
  ASSIGN_OR_RETURN(const MapReader* const store, backend_.store());
  names_read_ = std::move(names);
  reading_ = store->ReadNames(names_read_);
  return absl::OkStatus();
}

void Call::RollBackTo(const Charges& earlier) {
  context_.budget() = earlier.budget;
  memory_.RollBackTo(earlier.memory);
}

absl::Status Call::ReadWhole(absl::FunctionRef<absl::Status()> read) {
  const Charges before = charges();
  return reading_->ReadWhole(context_, [&] {
    RollBackTo(before);
    return read();
  });
}

void Call::WaiveLimits() {
  memory_.WaiveLimits();
  context_.budget() = reply_budget_ = Budget(std::numeric_limits<int64_t>::max(), &memory_);
}

}  // namespace tensorops::server
