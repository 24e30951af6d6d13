#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <google/protobuf/message.h>

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/maps/map_ops.h"
#include "core/pipeline/value_spec.h"
#include "core/runtime/context.h"
#include "server/config/needs.h"
#include "tensorops/v1/tensor.pb.h"

// The table of ops. Each other file here defines one, or a family; its RPC, its pipeline step, its
// metrics and its reflection all follow from that.
namespace tensorops::server {

// Where an op's arguments come from, and where its results go: an RPC's messages, or other steps.
class OpCall {
 public:
  virtual ~OpCall() = default;

  virtual OpContext& context() = 0;
  // For what is decoded from the request.
  virtual Budget& request_budget() = 0;
  // What stands in for a field of the request. Nothing, outside a pipeline.
  virtual std::span<const Tensor> Supplied(std::string_view field) const = 0;
  // Calls `read` with the request's map, as often as it takes to see each write whole, and gives
  // the map's position. A pipeline does that around all its lookups, so a step gives 0.
  virtual absl::StatusOr<uint64_t> ReadMap(absl::FunctionRef<absl::Status(const Map&)> read) = 0;
  virtual LookupCounts& counts() = 0;
  // Sets a Tensor field of the response, or adds to a repeated one.
  virtual absl::Status Give(int field_number, const Tensor& tensor) = 0;
  // Sets the response's other fields. A step has no use for them.
  virtual void GiveOtherFields(const google::protobuf::Message& response) = 0;

  // A field's tensors: those that are supplied, or else the request's own.
  absl::StatusOr<Tensor> Input(std::string_view field, const v1::Tensor& message);
  absl::StatusOr<std::optional<Tensor>> OptionalInput(std::string_view field, bool in_request,
                                                      const v1::Tensor& message);
  absl::StatusOr<std::vector<Tensor>> Inputs(
      std::string_view field, const google::protobuf::RepeatedPtrField<v1::Tensor>& messages);

 private:
  virtual absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message) = 0;
};

// What is known of an op's operands before it runs, as a pipeline's step or as an RPC.
class KnownStep {
 public:
  virtual ~KnownStep() = default;

  // Decodes the request. It supplies nothing for a bound field.
  virtual OpCall& constants() const = 0;
  virtual bool IsBound(std::string_view field) const = 0;
  // Whether the field is bound, or has constant tensors.
  virtual bool Has(std::string_view field) const = 0;
  // Shows each of the field's tensors; of a step's long constant list, only its start.
  virtual void ForEachType(std::string_view field,
                           absl::FunctionRef<void(const ValueSpec&)> visit) const = 0;
  // Null if the spec of the step's map is not known.
  virtual const MapSpec* map() const = 0;
  // For `work`: as in StepTypes.
  virtual double value_bytes() const = 0;
  virtual double string_bytes() const = 0;

  std::vector<ValueSpec> Types(std::string_view field) const;
  // Of a field that is one tensor.
  ValueSpec Type(std::string_view field) const;
  // The sum of MostElements over the field's tensors.
  double Elements(std::string_view field) const;
  absl::Status Require(std::initializer_list<std::string_view> fields) const;
  // For a field that takes lists of numbers.
  absl::Status CheckVectors(std::string_view field, bool of_floats) const;
};

// A field of an op's response, and an element of it if it is repeated.
struct OutputField {
  int field_number;
  size_t element;
};

// Runs a step in place of its op's `run`, with what was worked out ahead.
using PreparedRun = std::function<absl::Status(OpCall&)>;

template <typename Request>
struct OpDefinition {
  template <typename Result, typename Subject, typename... Rest>
  using Function = std::function<Result(Subject&, const Request&, Rest...)>;

  Needs needs;
  // Charges the context's budget before it allocates, and has no effect but its results.
  Function<absl::Status, OpCall> run;
  // INVALID_ARGUMENT if no run of the step could succeed.
  Function<absl::Status, const KnownStep> check;
  // INVALID_ARGUMENT if there will be no such output.
  Function<absl::StatusOr<ValueSpec>, const KnownStep, OutputField> output_type;
  // What a run takes beyond reading each operand once, and writing each output whose shape
  // `output_type` knows. Every operand's shape is known, but an RPC's may not pass `check`.
  Function<Work, const KnownStep> work;
  // Optional, and may give nothing. It comes before `check`, and charges what it keeps.
  Function<absl::StatusOr<PreparedRun>, const KnownStep, Budget&> prepare = {};
  // The fields that have the same rows, one for each item. Context is repeated there. Naming
  // any is the promise of StepOp::maps_rows.
  std::vector<std::string_view> row_fields = {};
};

// An entry of the table. Its functions take only messages of the type of `request`.
struct Op : OpDefinition<google::protobuf::Message> {
  const google::protobuf::Message& request;
  // The RPC that takes that request, and its field in the oneof of v1::Step.
  const google::protobuf::MethodDescriptor& method;
  const google::protobuf::FieldDescriptor& step_field;
  // Of the request. Null for an op that reads no map.
  const google::protobuf::FieldDescriptor* map_name_field;
};

// In the order of v1::Step's fields, every one of which must have been registered.
const std::vector<Op>& AllOps();

// A constant of this type, at namespace scope, puts an op in the table.
class OpRegistration {
 public:
  template <typename Request>
  explicit OpRegistration(const OpDefinition<Request>& op) {
    Add([]() -> const google::protobuf::Message& { return Request::default_instance(); },
        {op.needs, Untyped(op.run), Untyped(op.check), Untyped(op.output_type), Untyped(op.work),
         Untyped(op.prepare), op.row_fields});
  }

 private:
  template <typename Result, typename Subject, typename Request, typename... Rest>
  static std::function<Result(Subject&, const google::protobuf::Message&, Rest...)> Untyped(
      const std::function<Result(Subject&, const Request&, Rest...)>& typed) {
    if (!typed) return {};
    return [typed](Subject& subject, const google::protobuf::Message& request, Rest... rest) {
      return typed(subject, static_cast<const Request&>(request), rest...);
    };
  }

  // Descriptors are not to be touched before main(), so the request comes as a function.
  static void Add(const google::protobuf::Message& (*request)(),
                  OpDefinition<google::protobuf::Message> op);
};

// The average length of a tensor's strings, or zero if it has none.
double MeanStringBytes(const Tensor& tensor);
// For estimates of work: what a message claims, before it is decoded and so checked.
double MeanStringBytes(const v1::Tensor& message);
ValueSpec SpecOf(const v1::Tensor& message);

template <typename T>
std::span<const T> SpanOf(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

}  // namespace tensorops::server
