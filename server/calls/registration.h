#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "server/calls/call.h"
#include "server/calls/method.h"

namespace tensorops::server {

// Adds the methods of one service.
class ServiceBuilder {
 public:
  template <typename Request>
  using Handle = absl::Status (*)(Call&, const Request&, wire::MessageWriter&);
  // As Handler::DeclareWork.
  template <typename Request>
  using Declare = absl::StatusOr<Work> (*)(Call&, const Request&, double limit);

  ServiceBuilder(Methods& methods, std::string service)
      : methods_(methods), service_(std::move(service)) {}

  // A method with one request and one reply, which `handle` writes. One of Cost::kDeclared needs
  // `declare`, unless handling a request takes no longer than parsing it.
  template <typename Request>
  void Unary(std::string name, Needs needs, Handle<Request> handle,
             std::type_identity_t<Declare<Request>> declare = nullptr) {
    methods_.push_back({service_, std::move(name), needs,
                        [=] { return std::make_unique<UnaryHandler<Request>>(handle, declare); }});
  }

  template <typename HandlerType>
  void Streaming(std::string name, Needs needs) {
    methods_.push_back({service_, std::move(name), needs,
                        [] { return std::make_unique<HandlerType>(); }, /*streaming=*/true});
  }

 private:
  template <typename Request>
  class UnaryHandler final : public Handler {
   public:
    UnaryHandler(Handle<Request> handle, Declare<Request> declare)
        : handle_(handle), declare_(declare) {}

    absl::StatusOr<Work> DeclareWork(Call& call, double limit) override {
      ASSIGN_OR_RETURN(const google::protobuf::Message* const request,
                       call.request().ParseWithin(Request::default_instance(), limit));
      if (request == nullptr) return Work::Unknown();
      if (declare_ == nullptr) return Work();
      return declare_(call, static_cast<const Request&>(*request), limit);
    }

    absl::StatusOr<Action> OnRequest(Call& call) override {
      ASSIGN_OR_RETURN(const Request* request, call.Parse<Request>());
      wire::MessageWriter reply;
      RETURN_IF_ERROR(handle_(call, *request, reply));
      return Action{std::move(reply), Action::Then::kFinish};
    }

   private:
    const Handle<Request> handle_;
    const Declare<Request> declare_;
  };

  Methods& methods_;
  const std::string service_;
};

}  // namespace tensorops::server
