#include "client/native/connection.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <sys/eventfd.h>

#include <thread>

#include "client/cli/commands.h"
#include "client/cli/outputs.h"
#include "client/cpp/shared_memory.h"
#include "client/cpp/streams.h"
#include "core/base/mutex.h"
#include "core/base/status.h"

namespace tensorops::native {
namespace {

using client_internal::Reply;
using client_internal::Request;
using client_internal::Route;
using NextReply = absl::StatusOr<std::optional<Reply>>;

// Waking a processor takes a good part of such a call.
constexpr absl::Duration kShortCall = absl::Microseconds(500);
constexpr std::string_view kRunPipelinePath = "/tensorops.v1.PipelineService/RunPipeline";

Request ToRequest(const Method& method, nb::handle parts, const Route& route) {
  // gRPC may still be sending after a call has timed out, when the caller is free to change its
  // arrays. A write must not store a mix of the two, so it takes copies.
  const auto lender = method.writes ? nullptr : std::make_shared<Borrowed>();
  if (route.shared_regions == nullptr || method.path != kRunPipelinePath) {
    return {method.ForClient(), ToMessage(parts, lender)};
  }
  ByName<Tensor> inputs;
  Request run = {method.ForClient(), ToMessage(parts, lender, &inputs)};
  return Check(client_internal::WithInputs(std::move(run), inputs, route.shared_regions));
}

absl::Status RunFileCommand(const Client& client, const std::vector<std::string>& arguments) {
  cli::CommandLine command_line("", {"", ""});
  cli::AddTransferCommands(command_line.root().AddChild("map", {"", ""}));
  cli::AddTableCommands(command_line.root().AddChild("table", {"", ""}));
  std::vector<const char*> words = {"tensorops"};
  for (const std::string& argument : arguments) words.push_back(argument.c_str());
  const auto outcome = command_line.Parse(static_cast<int>(words.size()), words.data());
  return outcome.action ? outcome.action(client) : absl::InvalidArgumentError(outcome.mistake);
}

}  // namespace

Stream::Stream(const Method& method, Route route)
    : method_(&method), state_(new State{std::move(route)}) {
  state_->route.is_interrupted = [cancelled = state_->cancelled,
                                  otherwise = std::move(state_->route.is_interrupted)] {
    return *cancelled || otherwise();
  };
}

nb::object Stream::Step(absl::FunctionRef<NextReply()> step) {
  if (*state_->cancelled) Check(absl::CancelledError("the stream has ended"));
  if (state_->is_in_step) throw nb::value_error("another thread or task is using this stream");
  absl::StatusOr<std::optional<SplitReply>> split;
  {
    state_->is_in_step = true;
    const absl::Cleanup leave = [&] {
      state_->is_in_step = false;
      if (*state_->cancelled) Cancel();
    };
    WithoutGil([&] {
      split = [&]() -> decltype(split) {
        ASSIGN_OR_RETURN(const std::optional<Reply> reply, step());
        if (!reply) return std::nullopt;
        return SplitReply::From(*reply, method_->response);
      }();
    });
  }
  const std::optional<SplitReply> reply = Check(std::move(split));
  return reply ? nb::object(reply->ToParts(method_->response)) : nb::none();
}

// A write returns before its bytes have left, and callers fill the same arrays again. So the
// messages of a stream take copies.
void Stream::OpenUpload(nb::handle first) {
  const wire::MessageWriter message = ToMessage(first, nullptr);
  Step([&] {
    return OpenWithRetries(state_->route, [&]() -> NextReply {
      ASSIGN_OR_RETURN(state_->stream, OpenStream(state_->route, method_->ForClient()));
      RETURN_IF_ERROR(state_->stream->Write(message));
      return std::nullopt;
    });
  });
}

void Stream::Write(nb::handle parts) {
  wire::MessageWriter message = ToMessage(parts, nullptr);
  Step([&]() -> NextReply {
    RETURN_IF_ERROR(state_->stream->Write(std::move(message)));
    return std::nullopt;
  });
}

nb::object Stream::Finish(nb::handle last) {
  wire::MessageWriter message = ToMessage(last, nullptr);
  return Step([&]() -> NextReply {
    RETURN_IF_ERROR(state_->stream->WriteLast(std::move(message)));
    ASSIGN_OR_RETURN(std::optional<Reply> reply, state_->stream->Next());
    RETURN_IF_ERROR(state_->stream->End());
    if (!reply) return client_internal::MalformedReply(InvalidArgument("it is missing"));
    return reply;
  });
}

nb::object Stream::OpenDownload(nb::handle request) {
  const wire::MessageWriter message = ToMessage(request, nullptr);
  return Step([&] {
    return OpenWithRetries(state_->route, [&]() -> NextReply {
      ASSIGN_OR_RETURN(state_->stream, OpenStream(state_->route, method_->ForClient()));
      RETURN_IF_ERROR(state_->stream->WriteLast(message));
      return state_->stream->Next();
    });
  });
}

nb::object Stream::Read() {
  return Step([&] { return state_->stream->Next(); });
}

void Stream::Cancel() {
  if (state_ == nullptr || getpid() != state_.get_deleter().maker) return;
  *state_->cancelled = true;
  if (state_->is_in_step) return;
  state_->stream.reset();
  state_->route = {};
}

// Tells an event loop which calls have ended. Thread-safe.
class Connection::Ended {
 public:
  Ended() {
    if (descriptor != -1) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  Ended(const Ended&) = delete;
  ~Ended() { close(descriptor); }

  void Add(uint64_t call) {
    {
      const Lock lock(mutex_);
      calls_.push_back(call);
      if (calls_.size() > 1) return;
    }
    eventfd_write(descriptor, 1);
  }

  std::vector<uint64_t> Take() {
    eventfd_t count = 0;
    eventfd_read(descriptor, &count);
    const Lock lock(mutex_);
    return std::exchange(calls_, {});
  }

  const int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

 private:
  Mutex mutex_;
  std::vector<uint64_t> calls_ ABSL_GUARDED_BY(mutex_);
};

Connection::Connection(const ClientOptions& options)
    : state_(new State{client_internal::Routes::Open(options),
                       std::make_shared<std::atomic<bool>>(false), std::make_shared<Ended>()}) {
  state_->route.is_interrupted = [closed = state_->closed] { return *closed || IsSignalled(); };
}

Route Connection::RouteWithin(TimeLimits limits) const {
  if (*state_->closed) throw nb::value_error("the client is closed");
  Route route = state_->route;
  route.timeout = absl::Seconds(limits.each_step);
  route.deadline = absl::Now() + absl::Seconds(limits.whole);
  return route;
}

nb::tuple Connection::Call(const Method& method, nb::handle parts, TimeLimits limits) {
  const Route route = RouteWithin(limits);
  Request request = ToRequest(method, parts, route);
  absl::StatusOr<SplitReply> reply;
  // Other callers would have better uses for the processor.
  const bool stays_awake = ++state_->blocked_callers == 1 && state_->last_call_was_short;
  const absl::Cleanup leave = [&, start = absl::Now()] {
    state_->last_call_was_short =
        --state_->blocked_callers == 0 && absl::Now() - start < kShortCall;
  };
  WithoutGil([&] {
    const auto call =
        RunCall(route, std::move(request), stays_awake ? kShortCall : absl::Duration());
    reply = SplitReply::From(call->Wait(), method.response);
  });
  return Check(std::move(reply)).ToParts(method.response);
}

int Connection::ended_descriptor() const { return state_->ended->descriptor; }

uint64_t Connection::Start(const Method& method, nb::handle parts, TimeLimits limits) {
  const Route route = RouteWithin(limits);
  Request request = ToRequest(method, parts, route);
  // Before the start, so that the transport's thread is not woken for it.
  if (state_->started.empty() && state_->last_call_was_short) PollCalls(*route.transport);
  const Started started = {&method, StartCall(route, std::move(request)), absl::Now(),
                           std::make_shared<Outcome>()};
  const uint64_t id = ++state_->last_call;
  state_->started.emplace(id, started);
  started.call->OnDone(
      [id, &method, outcome = started.outcome, ended = state_->ended](const Reply& reply) {
        outcome->reply = SplitReply::From(reply, method.response);
        outcome->time = absl::Now();
        outcome->is_known = true;
        ended->Add(id);
      });
  return id;
}

bool Connection::Poll(uint64_t call) {
  const auto transport = state_->route.transport;
  const auto started = state_->started.find(call);
  if (transport == nullptr || started == state_->started.end()) return false;
  const std::shared_ptr<const Outcome> outcome = started->second.outcome;
  if (state_->started.size() > 1 || !state_->last_call_was_short ||
      absl::Now() - started->second.time > kShortCall) {
    StopPollingCalls(*transport);
    return false;
  }
  WithoutGil([&] {
    // The server may need this very processor.
    std::this_thread::yield();
    PollCalls(*transport);
  });
  return !outcome->is_known;
}

std::vector<uint64_t> Connection::TakeEnded() {
  Borrowed::Return();
  return state_->ended->Take();
}

nb::tuple Connection::TakeReply(uint64_t call) {
  const auto started = state_->started.extract(call);
  if (started.empty()) throw nb::key_error();
  Outcome& outcome = *started.mapped().outcome;
  state_->last_call_was_short = outcome.time - started.mapped().time < kShortCall;
  return Check(std::move(outcome.reply)).ToParts(started.mapped().method->response);
}

void Connection::Forget(uint64_t call) {
  if (const auto started = state_->started.extract(call)) started.mapped().call->Cancel();
}

Stream Connection::MakeStream(const Method& method, TimeLimits limits) const {
  return {method, RouteWithin(limits)};
}

void Connection::RunCommand(const std::vector<std::string>& arguments, nb::handle log,
                            nb::handle is_cancelled, TimeLimits limits) const {
  Route route = RouteWithin(limits);
  bool cancelled = false;
  route.is_interrupted = [&, otherwise = std::move(route.is_interrupted),
                          asked = absl::Now()]() mutable {
    // Each wait for the GIL may take milliseconds, and a load has a step for each half megabyte.
    if (absl::Now() - asked > client_internal::kInterruptInterval / 2) {
      WithGil([&] { cancelled = nb::cast<bool>(is_cancelled()); });
      asked = absl::Now();
    }
    return cancelled || otherwise();
  };
  absl::Status status;
  WithoutGil([&] {
    const cli::Redirection redirection(
        [&](std::string_view text) { WithGil([&] { log(nb::bytes(text.data(), text.size())); }); });
    status = RunFileCommand(client_internal::Routes::ClientOn(route), arguments);
  });
  Check(status);
}

std::string Connection::TakeShortage() const {
  const auto& regions = state_->route.shared_regions;
  return regions == nullptr ? "" : client_internal::TakeShortage(*regions);
}

void Connection::Close() {
  *state_->closed = true;
  for (const auto& [id, started] : state_->started) started.call->Cancel();
  state_->route = {};
  Borrowed::Return();
}

}  // namespace tensorops::native
