#include "server/pipelines/step_fields.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/pipeline/reference.h"
#include "server/ops/op.h"

namespace tensorops::server {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

bool HoldsTensors(const FieldDescriptor& field) {
  return field.message_type() == v1::Tensor::descriptor();
}

// A repeated field of tensors, or of lists of numbers.
bool HasElements(const FieldDescriptor& field) {
  return field.is_repeated() && field.message_type() != nullptr;
}

bool CanBind(const FieldDescriptor& field) { return HoldsTensors(field) || field.is_repeated(); }

bool IsSet(const Message& request, const FieldDescriptor& field) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  return field.is_repeated() ? reflection.FieldSize(request, &field) != 0
                             : reflection.HasField(request, &field);
}

absl::Status CannotBind(std::string_view key, const google::protobuf::Descriptor& request) {
  std::string fields;
  for (int i = 0; i < request.field_count(); ++i) {
    const FieldDescriptor& field = *request.field(i);
    if (!CanBind(field)) continue;
    fields += (fields.empty() ? "" : ", ") + std::string(field.name());
    if (HasElements(field)) fields += ".N";
  }
  return InvalidArgument("bind has {}, but the fields that can be bound are {}", Quoted(key),
                         fields);
}

}  // namespace

absl::StatusOr<StepFields> StepFields::Read(const v1::Step& step, const Message& request,
                                            wire::TensorDecoder& decoder) {
  StepFields fields;
  RETURN_IF_ERROR(fields.ReadBindings(step, request));
  RETURN_IF_ERROR(fields.ReadConstants(request, decoder));
  return fields;
}

absl::Status StepFields::ReadConstants(const Message& request, wire::TensorDecoder& decoder) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(request, &fields);
  for (const FieldDescriptor* const field : fields) {
    if (!HoldsTensors(*field)) continue;
    const std::string name(field->name());
    const int count = field->is_repeated() ? reflection.FieldSize(request, field) : 1;
    RETURN_IF_ERROR(decoder.budget().Charge(name, static_cast<size_t>(count), sizeof(Tensor)));
    Tensors& tensors = constants_[name];
    tensors.resize(static_cast<size_t>(count));
    for (int i = 0; i < count; ++i) {
      const Message& message = field->is_repeated()
                                   ? reflection.GetRepeatedMessage(request, field, i)
                                   : reflection.GetMessage(request, field);
      ASSIGN_OR_RETURN(tensors[static_cast<size_t>(i)],
                       decoder.Decode(field->is_repeated() ? fmt::format("{}[{}]", name, i) : name,
                                      static_cast<const v1::Tensor&>(message)));
    }
    for (const Tensor& tensor : tensors) {
      const double string_bytes = MeanStringBytes(tensor);
      constant_work_ += WorkToCopy(ValueSpec::Of(tensor), string_bytes);
      constant_string_bytes_ = std::max(constant_string_bytes_, string_bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status StepFields::ReadBindings(const v1::Step& step, const Message& request) {
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  // By field, then by element. A field that is bound as a whole has no element.
  std::map<std::pair<std::string, std::optional<size_t>>, Pipeline::Binding> sorted;
  for (const auto& [key, reference] : step.bind()) {
    const size_t dot = key.find('.');
    const std::string name = key.substr(0, dot);
    const FieldDescriptor* const field = type.FindFieldByName(name);
    if (field == nullptr || !CanBind(*field)) return CannotBind(key, type);
    std::optional<size_t> element;
    if (dot != std::string::npos) {
      element = ParseIndex(std::string_view(key).substr(dot + 1));
      if (!element || !HasElements(*field)) return CannotBind(key, type);
    } else if (HasElements(*field) && !HoldsTensors(*field)) {
      return CannotBind(key, type);
    }
    if (IsSet(request, *field)) {
      return InvalidArgument("{} is both bound and constant, but can be only one", name);
    }
    sorted[{name, element}] = {key, reference, HasElements(*field) && !element};
  }

  for (auto& [key, binding] : sorted) {
    const auto& [name, element] = key;
    Range& range = bound_.try_emplace(name, Range{bindings_.size(), 0}).first->second;
    if (range.count != 0 && bindings_.back().takes_list) {
      return InvalidArgument("{} is bound both as a whole and by element", name);
    }
    if (element && *element != range.count) {
      return InvalidArgument("{} is bound, but {}.{} is not", binding.field, name, range.count);
    }
    ++range.count;
    bindings_.push_back(std::move(binding));
  }
  return absl::OkStatus();
}

std::span<const Tensor> StepFields::Constant(std::string_view field) const {
  const auto constant = constants_.find(field);
  return constant == constants_.end() ? std::span<const Tensor>() : constant->second;
}

void StepFields::ForEachType(std::string_view field, const StepTypes& step,
                             absl::FunctionRef<void(const ValueSpec&)> visit) const {
  if (const auto bound = bound_.find(field); bound != bound_.end()) {
    for (const ValueSpec& type : step.operands.subspan(bound->second.first, bound->second.count)) {
      visit(type);
    }
    return;
  }
  const std::span<const Tensor> constants = Constant(field);
  for (const Tensor& constant : constants.first(std::min(constants.size(), Pipeline::kMostParts))) {
    visit(ValueSpec::Of(constant));
  }
}

void StepFields::Gather(std::span<Tensors> operands) const {
  for (const auto& [field, range] : bound_) {
    for (size_t i = 1; i < range.count; ++i) {
      operands[range.first].push_back(std::move(operands[range.first + i][0]));
    }
  }
}

std::span<const Tensor> StepFields::Supplied(std::string_view field,
                                             std::span<const Tensors> gathered) const {
  const auto bound = bound_.find(field);
  return bound == bound_.end() ? Constant(field) : gathered[bound->second.first];
}

}  // namespace tensorops::server
