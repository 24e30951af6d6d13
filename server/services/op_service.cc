#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "server/calls/call.h"
#include "server/ops/op.h"
#include "server/services/lookups.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// An op as an RPC of its own: arguments come from the request, and results go into the reply.
class ServedOp final : public OpCall {
 public:
  ServedOp(Call& call, std::string_view map_name) : call_(call), map_name_(map_name) {}
  ~ServedOp() override { call_.backend().map_counters.Add(map_name_, counts_); }

  OpContext& context() override { return call_.context(); }
  Budget& request_budget() override { return call_.decoder().budget(); }
  std::span<const Tensor> Supplied(std::string_view) const override { return {}; }
  absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message) override {
    return call_.decoder().Decode(field, message);
  }
  absl::StatusOr<uint64_t> ReadMap(absl::FunctionRef<absl::Status(const Map&)> read) override {
    return server::ReadMap(call_, map_name_, [&](const Map& map) {
      counts_ = {};
      return read(map);
    });
  }
  LookupCounts& counts() override { return counts_; }
  absl::Status Give(int field_number, const Tensor& tensor) override {
    return call_.Encode(reply_, field_number, tensor);
  }
  void GiveOtherFields(const Message& response) override { reply_.AddFields(response); }

  wire::MessageWriter TakeReply() { return std::move(reply_); }

 private:
  Call& call_;
  const std::string_view map_name_;
  wire::MessageWriter reply_;
  LookupCounts counts_;
};

template <typename Visit>
void ForEachTensor(const Message& request, const FieldDescriptor& field, Visit visit) {
  if (field.message_type() != v1::Tensor::descriptor()) return;
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  if (field.is_repeated()) {
    for (int i = 0; i < reflection.FieldSize(request, &field); ++i) {
      visit(static_cast<const v1::Tensor&>(reflection.GetRepeatedMessage(request, &field, i)));
    }
  } else if (reflection.HasField(request, &field)) {
    visit(static_cast<const v1::Tensor&>(reflection.GetMessage(request, &field)));
  }
}

// What an RPC's request claims of its operands. None has been decoded, so none is a constant.
class RequestedStep final : public KnownStep {
 public:
  // `map` may be null.
  RequestedStep(Call& call, const Message& request, const Map* map)
      : request_(request), map_(map), no_constants_(call, {}) {}

  Work Estimate(const Op& op, double limit) {
    Work work;
    const google::protobuf::Descriptor& operands = *op.method.input_type();
    for (int i = 0; i < operands.field_count(); ++i) {
      ForEachTensor(request_, *operands.field(i), [&](const v1::Tensor& tensor) {
        const double bytes = MeanStringBytes(tensor);
        string_bytes_ = std::max(string_bytes_, bytes);
        work += WorkToCopy(SpecOf(tensor), bytes);
      });
    }
    // So the op is asked only about small, known shapes.
    if (!work.Within(limit)) return work;
    work += op.work(*this, request_);
    const google::protobuf::Descriptor& results = *op.method.output_type();
    for (int i = 0; i < results.field_count(); ++i) {
      const FieldDescriptor& field = *results.field(i);
      if (field.message_type() != v1::Tensor::descriptor() || field.is_repeated()) continue;
      const absl::StatusOr<ValueSpec> result = op.output_type(*this, request_, {field.number(), 0});
      if (!result.ok() || MostElements(*result) == Work::kUnbounded) continue;
      work += WorkToCopy(*result, std::max(string_bytes_, value_bytes()));
    }
    return work;
  }

  OpCall& constants() const override { return no_constants_; }
  bool IsBound(std::string_view) const override { return false; }
  bool Has(std::string_view field) const override {
    bool any = false;
    ForEachType(field, [&](const ValueSpec&) { any = true; });
    return any;
  }
  void ForEachType(std::string_view field,
                   absl::FunctionRef<void(const ValueSpec&)> visit) const override {
    if (const FieldDescriptor* const found = request_.GetDescriptor()->FindFieldByName(field)) {
      ForEachTensor(request_, *found, [&](const v1::Tensor& tensor) { visit(SpecOf(tensor)); });
    }
  }
  const MapSpec* map() const override {
    return map_ != nullptr && map_->spec() ? &*map_->spec() : nullptr;
  }
  double value_bytes() const override {
    return map_ == nullptr ? 0 : static_cast<double>(map_->largest_value_bytes());
  }
  double string_bytes() const override { return string_bytes_; }

 private:
  const Message& request_;
  const Map* const map_;
  mutable ServedOp no_constants_;
  double string_bytes_ = 0;
};

class OpHandler final : public Handler {
 public:
  explicit OpHandler(const Op& op) : op_(op) {}

  absl::StatusOr<Work> DeclareWork(Call& call, double limit) override {
    ASSIGN_OR_RETURN(const Message* const request, call.request().ParseWithin(op_.request, limit));
    if (request == nullptr) return Work::Unknown();
    RETURN_IF_ERROR(BeginReading(call, *request));
    const MapReading* const reading = call.reading().get();
    if (reading != nullptr && !reading->in_memory()) return Work::Unknown();
    return RequestedStep(call, *request, reading == nullptr ? nullptr : reading->maps[0].get())
        .Estimate(op_, limit);
  }

  absl::StatusOr<Action> OnRequest(Call& call) override {
    // TensorFlow pads a short list of values. In a key, that would hide a mistake.
    const bool pads = op_.map_name_field == nullptr;
    ASSIGN_OR_RETURN(
        const Message* const request,
        call.Parse(op_.request, pads ? wire::ShortLists::kPad : wire::ShortLists::kRefuse));
    RETURN_IF_ERROR(BeginReading(call, *request));
    ServedOp served(call, map_name_);
    RETURN_IF_ERROR(op_.run(served, *request));
    return Action{served.TakeReply(), Action::Then::kFinish};
  }

 private:
  absl::Status BeginReading(Call& call, const Message& request) {
    if (op_.map_name_field == nullptr || call.reading() != nullptr) return absl::OkStatus();
    map_name_ = request.GetReflection()->GetString(request, op_.map_name_field);
    return BeginLookup(call, map_name_);
  }

  const Op& op_;
  std::string map_name_;
};

}  // namespace

void AddOps(Methods& methods) {
  for (const Op& op : AllOps()) {
    methods.push_back({std::string(op.method.service()->full_name()), std::string(op.method.name()),
                       op.needs, [&op] { return std::make_unique<OpHandler>(op); }});
  }
}

}  // namespace tensorops::server
