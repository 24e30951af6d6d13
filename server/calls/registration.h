#pragma once

#include <memory>
#include <string>
#include <utility>

#include "server/calls/call.h"
#include "server/calls/method.h"

namespace tensorops::server {

// Adds the methods of one service.
class ServiceBuilder {
 public:
  ServiceBuilder(Methods& methods, std::string service)
      : methods_(methods), service_(std::move(service)) {}

  // A method with one request and one reply, which `handle` writes.
  template <typename Request>
  void Unary(std::string name, Needs needs,
             absl::Status (*handle)(Call&, const Request&, wire::MessageWriter&)) {
    methods_.push_back({service_, std::move(name), needs,
                        [handle] { return std::make_unique<UnaryHandler<Request>>(handle); }});
  }

  // A method that takes several turns.
  template <typename HandlerType>
  void Stepped(std::string name, Needs needs) {
    methods_.push_back({service_, std::move(name), needs,
                        [] { return std::make_unique<HandlerType>(); }, /*stepped=*/true});
  }

 private:
  template <typename Request>
  class UnaryHandler final : public Handler {
   public:
    using Function = absl::Status (*)(Call&, const Request&, wire::MessageWriter&);

    explicit UnaryHandler(Function handle) : handle_(handle) {}

    absl::StatusOr<Turn> OnRequest(Call& call) override {
      ASSIGN_OR_RETURN(const Request* request, call.Parse<Request>());
      wire::MessageWriter reply;
      RETURN_IF_ERROR(handle_(call, *request, reply));
      return Turn{std::move(reply), Turn::Then::kFinish};
    }

   private:
    const Function handle_;
  };

  Methods& methods_;
  const std::string service_;
};

}  // namespace tensorops::server
