#include "server/executor/served_call.h"

#include <absl/strings/ascii.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace tensorops::server {
namespace {

constexpr std::chrono::milliseconds kPauseLength(100);
// Anyone may start an open call, and its messages are tiny.
constexpr Seconds kOpenStallTimeout(5);
// A call that is this old, and waits for its client, counts as slow.
constexpr std::chrono::milliseconds kSlowAge(250);
// A slow call counts as abandoned after this long without its request, whose size is unknown; or
// a second after its reply would have crossed a poor link.
constexpr Seconds kRequestTimeout(5);
constexpr double kPoorLinkBytesPerSecond = 10e6;

absl::StatusOr<wire::Encoding> EncodingNamed(std::optional<std::string_view> name) {
  if (!name) return wire::Encoding::kPacked;
  if (name == "typed") return wire::Encoding::kTyped;
  return InvalidArgument(
      "the metadata tensorops-encoding is {}, but needs to be \"typed\" or absent", Quoted(*name));
}

std::string Sha256(std::string_view secret) {
  std::string digest(SHA256_DIGEST_LENGTH, 0);
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

// Adds the time until its end to a total.
class Stopwatch {
 public:
  explicit Stopwatch(std::chrono::nanoseconds& total) : total_(total) {}
  ~Stopwatch() { total_ += ServedCall::Clock::now() - start_; }

 private:
  std::chrono::nanoseconds& total_;
  const ServedCall::Clock::time_point start_ = ServedCall::Clock::now();
};

}  // namespace

// Awaits `begin(completion)`, and gives the operation's `ok`. Once `begin` has been called, another
// thread may already be running the coroutine, so it works on a copy and nothing follows it.
template <typename Begin>
auto ServedCall::Operation(Begin begin) {
  struct Awaiter {
    bool await_ready() const { return false; }
    void await_suspend(std::coroutine_handle<> coroutine) const {
      call.resumption_.coroutine = coroutine;
      const Begin copy = begin;
      copy(call.resumption_);
    }
    bool await_resume() const {
      call.StopWaiting();
      return call.resumption_.ok;
    }
    ServedCall& call;
    Begin begin;
  };
  return Awaiter{*this, begin};
}

// An operation that a silent client could hold up for ever.
template <typename Begin>
auto ServedCall::ClientOperation(Begin begin) {
  waiting_since_.store(Clock::now(), std::memory_order_release);
  return Operation(begin);
}

auto ServedCall::MoveTo(TaskQueue* queue) {
  return Operation(
      [queue](Completion& done) { queue->Submit([&done] { done.OnComplete(true); }); });
}

ServedCall::Coroutine ServedCall::Serve() {
  route_.metrics->Begin();
  absl::Status status = Admit();
  Action action{std::nullopt, Action::Then::kRead};
  while (status.ok() && action.then != Action::Then::kFinish) {
    if (action.reply) {
      record_.sent_bytes += action.reply->size();
      const bool sent = co_await ClientOperation(
          [&](Completion& done) { stream_.Write(*std::exchange(action.reply, {}), done); });
      if (!sent) status = absl::CancelledError("the client has gone");
      if (!sent) break;
    }
    call_->ReleaseMemory();
    if (action.then == Action::Then::kRead) {
      const bool read = co_await ClientOperation([&](Completion& done) { stream_.Read(done); });
      status = read ? Receive() : call_->EndRequests();
      if (!read || !status.ok()) break;
    } else if (action.then == Action::Then::kPause) {
      paused_ = true;
      co_await ClientOperation([&](Completion& done) { stream_.Sleep(kPauseLength, done); });
      paused_ = false;
    }

    absl::StatusOr<Placement> placement = ChooseThread();
    if (placement.ok() && *placement == Placement::kParseFirst) {
      {
        const Stopwatch stopwatch(record_.queue);
        co_await MoveTo(executor_.QueueFor(*placement));
      }
      placement = ChooseThread(/*after_parsing=*/true);
    }
    status = placement.status();
    if (!status.ok()) break;
    if (TaskQueue* const queue = executor_.QueueFor(*placement)) {
      const Stopwatch stopwatch(record_.queue);
      co_await MoveTo(queue);
    }
    absl::StatusOr<Action> next = Run(*placement);
    status = next.status();
    if (next.ok()) action = *std::move(next);
    if (!status.ok() || !action.reply || headers_.translator == nullptr) continue;
    if (executor_.QueueFor(*placement) == nullptr && !MayTranslateInline(action.reply->size())) {
      const Stopwatch stopwatch(record_.queue);
      co_await MoveTo(executor_.QueueFor(Placement::kCompute));
    }
    status = Translate(action.reply);
  }

  // Before the status, so that a client who hears of a failed import finds its memory free.
  if (call_ && route_.method->needs.cost == Cost::kBulk) {
    co_await MoveTo(executor_.QueueFor(*ChoosePlacement(*call_, /*alone=*/false)));
    call_->Close();
  }
  Finish(status, std::move(action.reply));
}

absl::Status ServedCall::Admit() {
  if (route_.method == nullptr) {
    return Error(absl::StatusCode::kUnimplemented, "there is no method {}", Quoted(headers_.path));
  }
  ASSIGN_OR_RETURN(
      Admission::Ticket ticket,
      executor_.admission().Admit(*route_.method, headers_.peer, headers_.authorization, arrival_));
  ASSIGN_OR_RETURN(const wire::Encoding encoding, EncodingNamed(headers_.encoding));
  if (headers_.needs_shared_store && route_.method->needs.store == StoreUse::kWrites &&
      !executor_.backend().config.has_remote_store()) {
    return absl::FailedPreconditionError(
        "this client has several addresses, but this server shares its maps with no other, so the "
        "write would reach only one; write through a client with one address, or use --store "
        "redis://");
  }
  ticket_.emplace(std::move(ticket));
  call_.emplace(executor_.backend(), *route_.method,
                Caller{headers_.peer, encoding, [this] { return Credential(); }, ticket_->role,
                       arrival_, headers_.translator});
  call_->cancellation().set_deadline(headers_.deadline);
  return absl::OkStatus();
}

// A digest of the token or else the certificate that the call was admitted with. Empty for neither.
std::string ServedCall::Credential() const {
  const Config& config = executor_.backend().config;
  if (const auto& header = headers_.authorization; header && !config.tokens.empty()) {
    return Sha256(absl::StripAsciiWhitespace(header->substr(header->find(' ') + 1)));
  }
  const std::string certificate = config.tls.client_ca.empty() ? "" : stream_.ClientCertificate();
  return certificate.empty() ? certificate : Sha256(certificate);
}

absl::Status ServedCall::Receive() {
  ASSIGN_OR_RETURN(wire::ReceivedBytes request, stream_.TakeMessage());
  record_.received_bytes += request.size;
  return call_->Receive(std::move(request));
}

absl::StatusOr<Placement> ServedCall::ChooseThread(bool after_parsing) {
  const Stopwatch stopwatch(record_.compute);
  const bool alone = headers_.transport_is_quiet && executor_.admission().calls_in_flight() == 1;
  ASSIGN_OR_RETURN(const Placement placement,
                   after_parsing ? PlaceAfterParsing(*call_) : ChoosePlacement(*call_, alone));
  if (const TaskQueue* const queue = executor_.QueueFor(placement)) {
    RETURN_IF_ERROR(queue->Check(headers_.deadline));
  }
  return placement;
}

absl::StatusOr<Action> ServedCall::Run(Placement placement) {
  const Stopwatch stopwatch(record_.compute);
  return RunPlaced(*call_, placement);
}

absl::Status ServedCall::Translate(std::optional<wire::MessageWriter>& reply) {
  const Stopwatch stopwatch(record_.compute);
  ASSIGN_OR_RETURN(reply, call_->Translate(*std::exchange(reply, {})));
  return absl::OkStatus();
}

// Another thread may destroy the call as soon as the stream has been told.
void ServedCall::Finish(const absl::Status& status, std::optional<wire::MessageWriter> last_reply) {
  record_.status = status;
  if (last_reply) record_.sent_bytes += last_reply->size();
  if (!status.ok()) {
    if (call_) call_->ReleaseMemory();
    ticket_.reset();
  }
  waiting_since_.store(Clock::now(), std::memory_order_release);
  stream_.Finish(status, std::move(last_reply));
}

void ServedCall::Review(Clock::time_point now) {
  const Clock::time_point since = waiting_since_.load(std::memory_order_acquire);
  if (since >= now || now - arrival_ < std::min<Seconds>(kSlowAge, stall_timeout())) return;
  const Seconds waited = now - since;
  if (waited >= stall_timeout() && !paused_) {
    if (std::exchange(stalled_, true)) return;
    spdlog::warn("cancelling {} from {}: its client has stalled (--stall-timeout)",
                 Quoted(headers_.path), headers_.peer);
    return stream_.Cancel();
  }
  if (!ticket_ || ticket_->slot.size() == 0) return;
  const size_t bytes = call_->bytes_held();
  const Seconds allowed = bytes == 0
                              ? kRequestTimeout
                              : Seconds(1 + static_cast<double>(bytes) / kPoorLinkBytesPerSecond);
  noted_as_slow_ = true;
  // A transfer's client may well need time between its messages.
  const bool abandoned = waited > allowed && route_.method->needs.cost != Cost::kBulk;
  executor_.backend().slow_clients.Note(this, {headers_.peer, &ticket_->slot.quota(), bytes,
                                               abandoned, [this] { stream_.Cancel(); }});
}

Seconds ServedCall::stall_timeout() const {
  const bool open = route_.method == nullptr || route_.method->needs.role == Role::kNone;
  const Seconds configured = executor_.backend().config.stall_timeout;
  return open ? std::min(configured, kOpenStallTimeout) : configured;
}

void ServedCall::StopWaiting() {
  waiting_since_.store(Clock::time_point::max(), std::memory_order_relaxed);
  // A slow stream stays one between its messages.
  if (noted_as_slow_ && !route_.method->streaming) ForgetSlowness();
}

void ServedCall::ForgetSlowness() {
  if (std::exchange(noted_as_slow_, false)) executor_.backend().slow_clients.Forget(this);
}

// A client's deadline passes a little before ours, and then it cancels. So what tells an expiry
// from a change of mind is that most of the time allowed went in receiving and sending.
bool ServedCall::ExpiredInTransit() const {
  if (!absl::IsCancelled(record_.status) && !absl::IsDeadlineExceeded(record_.status)) return false;
  const Seconds left = headers_.deadline - Cancellation::Clock::now();
  return 2 * (record_.total - record_.queue - record_.compute) > record_.total + left;
}

void ServedCall::OnCancelled() {
  cancelled_ = true;
  if (call_) call_->cancellation().Cancel();
}

void ServedCall::End() {
  ForgetSlowness();
  record_.total = Clock::now() - arrival_;
  // What the client saw, which for a cancelled call is not what we tried to send.
  if (call_ && cancelled_) record_.status = call_->cancellation().Check();
  route_.metrics->End(record_);
  if (call_ && ExpiredInTransit()) {
    executor_.admission().OnExpiredInTransit(*route_.method, headers_.peer, arrival_);
  }

  const Seconds threshold = executor_.backend().config.slow_call_threshold;
  // A stream lasts as long as its client likes.
  if (threshold.count() > 0 && record_.total >= threshold && call_ && !route_.method->streaming) {
    const std::optional<Trace>& trace = call_->trace();
    executor_.slow_calls().Add(
        {route_.method->name, headers_.peer, record_, trace ? &*trace : nullptr,
         stream_.Header("x-request-id"), stream_.Header("traceparent")},
        arrival_ + record_.total);
  }

  const bool our_fault = absl::IsInternal(record_.status) || absl::IsDataLoss(record_.status);
  const auto level = our_fault ? spdlog::level::err : spdlog::level::debug;
  if (spdlog::should_log(level)) {
    spdlog::log(level, "{} from {} took {:.3f} ms: {} {}", Quoted(headers_.path), headers_.peer,
                Seconds(record_.total).count() * 1e3,
                absl::StatusCodeToString(record_.status.code()), MessageOf(record_.status));
  }
}

}  // namespace tensorops::server
