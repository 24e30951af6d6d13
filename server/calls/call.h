#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/runtime/context.h"
#include "server/calls/backend.h"
#include "server/calls/call_memory.h"
#include "server/calls/method.h"
#include "server/calls/request.h"
#include "server/calls/trace.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {

// Who made a call, and how it wants to be answered.
struct Caller {
  // Names the connection, and must outlive the call.
  std::string_view peer = {};
  wire::Encoding encoding = wire::Encoding::kPacked;
  // Gives bytes that tell its token or certificate from any other. Few calls need them.
  std::function<std::string()> credential = [] { return std::string(); };
  Role role = Role::kReadWrite;
  std::chrono::steady_clock::time_point arrival = {};
  // Null if its messages are protobuf's. It must outlive the call.
  Translator* translator = nullptr;
};

// One call's handler, with all that it may use. Each message has its own budgets, for its tensors,
// the results and the encoded reply. Not thread-safe, but for cancellation().
class Call {
 public:
  Call(Backend& backend, const Method& method, Caller caller = {});

  // For the executor.

  const Method& method() const { return method_; }
  Cancellation& cancellation() { return cancellation_; }
  // Fails if the message is too large, or the server has no memory for it.
  absl::Status Receive(wire::ReceivedBytes bytes);
  // As Handler::DeclareWork, with the parsing that it has done.
  absl::StatusOr<Work> DeclareWork(double limit);
  // Runs the handler once: on the message received, or else to continue. Its kernels spread over
  // the compute pool if `parallel`.
  absl::StatusOr<Action> Run(bool parallel);
  // For a caller that has a translator: what Run gave, in the caller's format.
  absl::StatusOr<wire::MessageWriter> Translate(wire::MessageWriter reply);
  // Frees the memory of the last Receive and Run. Call it once their reply has been sent.
  void ReleaseMemory();
  absl::Status EndRequests() { return handler_->OnRequestsEnded(); }
  // Of the server's bytes in flight.
  size_t bytes_held() const { return memory_.held(); }
  // Destroys the handler. For a transfer that can take a while.
  void Close() { handler_.reset(); }

  // For the handler, in DeclareWork and Run.

  Backend& backend() { return backend_; }
  ReceivedRequest& request() { return *request_; }
  // The maps that the call looks keys up in, or null. They stay until the end of Run.
  std::unique_ptr<MapReading>& reading() { return reading_; }
  // Sets reading() to one of these names, which the call keeps.
  absl::Status BeginReading(std::vector<std::string> names);
  wire::Encoding encoding() const { return caller_.encoding; }
  Role role() const { return caller_.role; }
  std::chrono::steady_clock::time_point arrival() const { return caller_.arrival; }
  // A pipeline's run fills it in, if it is set by then.
  std::optional<Trace>& trace() { return trace_; }

  // For the handler, in Run.

  OpContext& context() { return context_; }
  // The shared memory that the caller has registered. It fails as Regions::For does.
  absl::StatusOr<Regions::Owned> regions() const {
    return backend_.regions.For(caller_.peer, caller_.credential());
  }
  // The message received, which lasts until the end of Run.
  template <typename Request>
  absl::StatusOr<const Request*> Parse() {
    ASSIGN_OR_RETURN(const google::protobuf::Message* const request,
                     Parse(Request::default_instance(), wire::ShortLists::kRefuse));
    return static_cast<const Request*>(request);
  }
  absl::StatusOr<const google::protobuf::Message*> Parse(const google::protobuf::Message& type,
                                                         wire::ShortLists short_lists);
  // For the fields of the parsed message.
  wire::TensorDecoder& decoder() { return *decoder_; }
  absl::Status Encode(wire::MessageWriter& reply, int field_number, const Tensor& tensor) {
    return reply.AddTensor(field_number, tensor, encoding(), reply_budget_);
  }
  Budget& reply_budget() { return reply_budget_; }
  // What has been charged so far, to go back to before some work is repeated.
  struct Charges {
    Budget budget;
    CallMemory::Usage memory;
  };
  Charges charges() { return {context_.budget(), memory_.usage()}; }
  void RollBackTo(const Charges& earlier);
  // As reading()->ReadWhole, but what one try has charged is given back before the next.
  absl::Status ReadWhole(absl::FunctionRef<absl::Status()> read);
  // For a message that cannot be refused, because stored rows must always be able to leave.
  void WaiveLimits();

 private:
  Backend& backend_;
  const Method& method_;
  const Caller caller_;
  Cancellation cancellation_;
  std::unique_ptr<Handler> handler_;
  CallMemory memory_;
  std::optional<ReceivedRequest> request_;
  std::vector<std::string> names_read_;
  std::unique_ptr<MapReading> reading_;
  std::optional<wire::TensorDecoder> decoder_;
  OpContext context_;
  Budget reply_budget_;
  std::optional<Trace> trace_;
};

}  // namespace tensorops::server
