#pragma once

#include <memory>
#include <string_view>

#include "server/calls/call.h"
#include "server/services/map_requests.h"
#include "server/services/read_ops.h"

namespace tensorops::server {

// An op as an RPC of its own: arguments come from the request, and results go into the reply.
class ServedOp final : public OpCall {
 public:
  ServedOp(Call& call, wire::MessageWriter& reply) : call_(call), reply_(reply) {}
  ~ServedOp() override { call_.CountLookups(map_name_, counts_); }

  OpContext& context() override { return call_.context(); }
  Budget& request_budget() override { return call_.decoder().budget(); }
  std::span<const Tensor> Supplied(std::string_view) const override { return {}; }
  absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message) override {
    return call_.decoder().Decode(field, message);
  }
  absl::StatusOr<const Map*> OpenMap(std::string_view name) override {
    map_name_ = name;
    ASSIGN_OR_RETURN(map_, server::OpenMap(call_, name));
    return map_.get();
  }
  LookupCounts& counts() override { return counts_; }
  absl::Status Give(int field_number, const Tensor& tensor) override {
    return call_.Encode(reply_, field_number, tensor);
  }

  // Once the op has opened it.
  const Map& map() const { return *map_; }

 private:
  Call& call_;
  wire::MessageWriter& reply_;
  std::string_view map_name_;
  std::shared_ptr<Map> map_;
  LookupCounts counts_;
};

template <typename Request>
absl::Status ServeOp(Call& call, const Request& request, wire::MessageWriter& reply) {
  ServedOp op(call, reply);
  return RunOp(op, request);
}

}  // namespace tensorops::server
