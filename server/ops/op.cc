#include "server/ops/op.h"

#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "tensorops/v1/pipeline.pb.h"

namespace tensorops::server {
namespace {

namespace protobuf = google::protobuf;

struct Registered {
  const protobuf::Message& (*request)();
  OpDefinition<protobuf::Message> op;
};

std::vector<Registered>& Registry() {
  static std::vector<Registered> registry;
  return registry;
}

const protobuf::MethodDescriptor* MethodThatTakes(const protobuf::Descriptor& request) {
  const protobuf::FileDescriptor& file = *request.file();
  for (int service = 0; service < file.service_count(); ++service) {
    for (int i = 0; i < file.service(service)->method_count(); ++i) {
      const protobuf::MethodDescriptor* const method = file.service(service)->method(i);
      if (method->input_type() == &request) return method;
    }
  }
  return nullptr;
}

Op EntryFor(const protobuf::FieldDescriptor& step_field) {
  const protobuf::Descriptor& request = *step_field.message_type();
  const auto registered = std::find_if(Registry().begin(), Registry().end(), [&](const auto& one) {
    return one.request().GetDescriptor() == &request;
  });
  const protobuf::MethodDescriptor* const method = MethodThatTakes(request);
  if (registered == Registry().end() || method == nullptr) {
    throw std::logic_error(std::string(request.name()) + " needs an RPC, and a file in server/ops");
  }
  return {registered->op, registered->request(), *method, step_field,
          request.FindFieldByName("map_name")};
}

}  // namespace

void OpRegistration::Add(const protobuf::Message& (*request)(),
                         OpDefinition<protobuf::Message> op) {
  Registry().push_back({request, std::move(op)});
}

const std::vector<Op>& AllOps() {
  static const std::vector<Op> all = [] {
    const protobuf::OneofDescriptor& oneof = *v1::Step::descriptor()->FindOneofByName("op");
    std::vector<Op> ops;
    ops.reserve(static_cast<size_t>(oneof.field_count()));
    for (int i = 0; i < oneof.field_count(); ++i) {
      // A model has no RPC of its own, so that only a publisher can supply one.
      if (oneof.field(i)->number() != v1::Step::kOnnx) ops.push_back(EntryFor(*oneof.field(i)));
    }
    if (ops.size() != Registry().size()) throw std::logic_error("an op lacks its field in Step");
    return ops;
  }();
  return all;
}

absl::StatusOr<Tensor> OpCall::Input(std::string_view field, const v1::Tensor& message) {
  const std::span<const Tensor> supplied = Supplied(field);
  return supplied.empty() ? Decode(field, message) : supplied[0];
}

absl::StatusOr<std::optional<Tensor>> OpCall::OptionalInput(std::string_view field, bool in_request,
                                                            const v1::Tensor& message) {
  if (!in_request && Supplied(field).empty()) return std::optional<Tensor>();
  ASSIGN_OR_RETURN(Tensor tensor, Input(field, message));
  return std::optional(std::move(tensor));
}

absl::StatusOr<std::vector<Tensor>> OpCall::Inputs(
    std::string_view field, const protobuf::RepeatedPtrField<v1::Tensor>& messages) {
  const std::span<const Tensor> supplied = Supplied(field);
  const size_t count = supplied.size() + static_cast<size_t>(messages.size());
  RETURN_IF_ERROR(request_budget().Charge(field, count, sizeof(Tensor)));
  std::vector<Tensor> tensors(supplied.begin(), supplied.end());
  if (!tensors.empty()) return tensors;
  tensors.reserve(count);
  for (const v1::Tensor& message : messages) {
    ASSIGN_OR_RETURN(Tensor tensor, Decode(fmt::format("{}[{}]", field, tensors.size()), message));
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

double MeanStringBytes(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString || tensor.size() == 0) return 0;
  return static_cast<double>(TextBytes(tensor)) / static_cast<double>(tensor.size());
}

double MeanStringBytes(const v1::Tensor& message) {
  if (message.dtype() == v1::DT_STRING && !message.tensor_content().empty()) {
    return static_cast<double>(message.tensor_content().size()) /
           std::max(1.0, MostElements(SpecOf(message)));
  }
  const auto& strings = message.string_val();
  if (strings.empty()) return 0;
  size_t bytes = 0;
  for (const std::string& text : strings) bytes += text.size();
  // The last string may be repeated to fill the shape.
  return std::max(static_cast<double>(bytes) / strings.size(),
                  static_cast<double>(strings.rbegin()->size()));
}

ValueSpec SpecOf(const v1::Tensor& message) {
  ValueSpec spec{.dtype = DTypeFromNumber(message.dtype())};
  spec.shape.emplace();
  for (const auto& dim : message.tensor_shape().dim()) spec.shape->push_back(dim.size());
  return spec;
}

std::vector<ValueSpec> KnownStep::Types(std::string_view field) const {
  std::vector<ValueSpec> types;
  ForEachType(field, [&](const ValueSpec& type) { types.push_back(type); });
  return types;
}

ValueSpec KnownStep::Type(std::string_view field) const {
  ValueSpec only;
  ForEachType(field, [&](const ValueSpec& type) { only = type; });
  return only;
}

double KnownStep::Elements(std::string_view field) const {
  double elements = 0;
  ForEachType(field, [&](const ValueSpec& type) { elements += MostElements(type); });
  return elements;
}

absl::Status KnownStep::Require(std::initializer_list<std::string_view> fields) const {
  for (const std::string_view field : fields) {
    if (!Has(field)) return InvalidArgument("{} is neither bound nor given", field);
  }
  return absl::OkStatus();
}

absl::Status KnownStep::CheckVectors(std::string_view field, bool of_floats) const {
  for (const ValueSpec& type : Types(field)) {
    const std::string_view needed = of_floats ? "a DT_FLOAT vector" : "a vector of integers";
    if (type.dtype && (of_floats ? type.dtype != DType::kFloat : !IsInteger(*type.dtype))) {
      return InvalidArgument("{} is {}, but needs {}", field, DTypeName(*type.dtype), needed);
    }
    if (type.shape && type.shape->size() != 1) {
      return InvalidArgument("{} has the shape {}, but needs {}", field, ShapeText(*type.shape),
                             needed);
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops::server
