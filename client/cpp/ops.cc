#include "client/cpp/ops.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/dynamic_message.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::client_internal {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// How reflection reaches a field of numbers.
template <typename T>
struct NumberAccess {
  T (Reflection::*get)(const Message&, const FieldDescriptor*) const;
  void (Reflection::*set)(Message*, const FieldDescriptor*, T) const;
  void (Reflection::*add)(Message*, const FieldDescriptor*, T) const;
};

// Calls `visit` with the field's NumberAccess. False if it does not hold numbers or bools.
template <typename Visit>
bool VisitNumbers(const FieldDescriptor& field, Visit visit) {
  using R = Reflection;
  const auto with = [&]<typename T>(NumberAccess<T> access) {
    visit(access);
    return true;
  };
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return with(NumberAccess<int32_t>{&R::GetInt32, &R::SetInt32, &R::AddInt32});
    case FieldDescriptor::CPPTYPE_INT64:
      return with(NumberAccess<int64_t>{&R::GetInt64, &R::SetInt64, &R::AddInt64});
    case FieldDescriptor::CPPTYPE_UINT32:
      return with(NumberAccess<uint32_t>{&R::GetUInt32, &R::SetUInt32, &R::AddUInt32});
    case FieldDescriptor::CPPTYPE_UINT64:
      return with(NumberAccess<uint64_t>{&R::GetUInt64, &R::SetUInt64, &R::AddUInt64});
    case FieldDescriptor::CPPTYPE_FLOAT:
      return with(NumberAccess<float>{&R::GetFloat, &R::SetFloat, &R::AddFloat});
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return with(NumberAccess<double>{&R::GetDouble, &R::SetDouble, &R::AddDouble});
    case FieldDescriptor::CPPTYPE_BOOL:
      return with(NumberAccess<bool>{&R::GetBool, &R::SetBool, &R::AddBool});
    default:
      return false;
  }
}

std::unique_ptr<Message> NewMessage(const Descriptor* type) {
  static auto* const factory = [] {
    auto* const made = new google::protobuf::DynamicMessageFactory;
    made->SetDelegateToGeneratedFactory(true);
    return made;
  }();
  return std::unique_ptr<Message>(factory->GetPrototype(type)->New());
}

template <typename Items>
std::string JoinNames(const Items& items) {
  return absl::StrJoin(items, ", ",
                       [](std::string* text, const auto& item) { *text += item.name; });
}

// RNG_ALGORITHM_PHILOX of RngAlgorithm is "philox".
std::string ChoiceName(const google::protobuf::EnumValueDescriptor& value) {
  std::string prefix;
  for (const char letter : value.type()->name()) {
    if (absl::ascii_isupper(static_cast<unsigned char>(letter)) && !prefix.empty()) prefix += '_';
    prefix += letter;
  }
  const std::string name = absl::AsciiStrToLower(value.name());
  return name.starts_with(absl::AsciiStrToLower(prefix + "_")) ? name.substr(prefix.size() + 1)
                                                               : name;
}

// `outer` has the name and the path of the message. A field that no OpArgument fits is left out.
void AddFieldsOf(const Descriptor& type, const OpField& outer, std::vector<OpField>& fields) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& own = *type.field(i);
    const Descriptor* const inner = own.message_type();
    OpField field = outer;
    field.name += (outer.name.empty() ? "" : ".") + std::string(own.name());
    field.path.push_back(&own);
    field.is_list = inner != nullptr && own.is_repeated();
    const auto take_dtype = [&]<typename T>(NumberAccess<T>) { field.dtype = DTypeOf<T>(); };

    if (inner == v1::Tensor::descriptor()) {
      field.kind = OpField::Kind::kTensor;
    } else if (VisitNumbers(own, take_dtype)) {
      field.kind = own.is_repeated() ? OpField::Kind::kNumbers : OpField::Kind::kNumber;
    } else if (field.is_list && inner->field_count() == 1 && inner->field(0)->is_repeated() &&
               VisitNumbers(*inner->field(0), take_dtype)) {
      field.kind = OpField::Kind::kNumbers;
      field.path.push_back(inner->field(0));
    } else if (own.is_repeated()) {
      continue;
    } else if (inner != nullptr) {
      AddFieldsOf(*inner, field, fields);
      continue;
    } else if (own.enum_type() == v1::DataType_descriptor()) {
      field.kind = OpField::Kind::kDType;
    } else if (own.enum_type() != nullptr) {
      field.kind = OpField::Kind::kChoice;
      for (int value = 0; value < own.enum_type()->value_count(); ++value) {
        field.choices.push_back(ChoiceName(*own.enum_type()->value(value)));
      }
      std::erase(field.choices, "unspecified");
    } else {
      field.kind = OpField::Kind::kText;
    }
    fields.push_back(std::move(field));
  }
}

absl::Status SetNumbers(const OpField& field, const Tensor& given, Message& message) {
  const FieldDescriptor* const own = field.path.back();
  if (given.rank() > (own->is_repeated() ? 1 : 0)) {
    return InvalidArgument("it is {}, but needs to be a {}", TypeText(given),
                           own->is_repeated() ? "vector" : "scalar");
  }
  ASSIGN_OR_RETURN(const Tensor numbers, ConvertNumbers(given, field.dtype));
  VisitNumbers(*own, [&]<typename T>(NumberAccess<T> access) {
    for (const T number : numbers.values<T>()) {
      (message.GetReflection()->*(own->is_repeated() ? access.add : access.set))(&message, own,
                                                                                 number);
    }
  });
  return absl::OkStatus();
}

// The message that has the last field of the path, with only that field.
absl::StatusOr<wire::MessageWriter> EncodeInnermost(const OpField& field,
                                                    const OpArgument& argument) {
  const FieldDescriptor* const own = field.path.back();
  const std::unique_ptr<Message> message = NewMessage(own->containing_type());
  const Reflection& reflection = *message->GetReflection();
  const auto* const tensor = std::get_if<Tensor>(&argument.value);
  const auto* const text = std::get_if<std::string>(&argument.value);
  const auto* const dtype = std::get_if<DType>(&argument.value);
  wire::MessageWriter encoded;
  switch (field.kind) {
    case OpField::Kind::kTensor:
      if (tensor == nullptr) return InvalidArgument("it needs a tensor");
      encoded.AddTensor(own->number(), *tensor);
      break;
    case OpField::Kind::kNumbers:
    case OpField::Kind::kNumber:
      if (tensor == nullptr) return InvalidArgument("it needs a number, or a tensor of them");
      RETURN_IF_ERROR(SetNumbers(field, *tensor, *message));
      break;
    case OpField::Kind::kChoice:
      if (text == nullptr || std::count(field.choices.begin(), field.choices.end(), *text) == 0) {
        return InvalidArgument("it needs to be one of {}", absl::StrJoin(field.choices, ", "));
      }
      for (int i = 0; i < own->enum_type()->value_count(); ++i) {
        const auto* const value = own->enum_type()->value(i);
        if (ChoiceName(*value) == *text) reflection.SetEnum(message.get(), own, value);
      }
      break;
    case OpField::Kind::kDType:
      if (dtype == nullptr) return InvalidArgument("it needs a DType");
      reflection.SetEnumValue(message.get(), own, static_cast<int>(*dtype));
      break;
    case OpField::Kind::kText:
      if (text == nullptr) return InvalidArgument("it needs a string");
      reflection.SetString(message.get(), own, *text);
  }
  encoded.AddFields(*message);
  return encoded;
}

// A message that is given twice is merged, so each value goes inside outer messages of its own.
absl::Status AddValue(const OpField& field, const OpArgument& value, wire::MessageWriter& request) {
  ASSIGN_OR_RETURN(wire::MessageWriter encoded, EncodeInnermost(field, value));
  for (size_t depth = field.path.size() - 1; depth-- > 0;) {
    wire::MessageWriter outer;
    outer.AddMessage(field.path[depth]->number(), std::move(encoded));
    encoded = std::move(outer);
  }
  request.Append(std::move(encoded));
  return absl::OkStatus();
}

absl::Status AddArgument(const OpField& field, const OpArgument& argument,
                         wire::MessageWriter& request) {
  if (!field.is_list) return AddValue(field, argument, request);
  const auto* const list = std::get_if<std::vector<Tensor>>(&argument.value);
  if (list == nullptr) return InvalidArgument("it needs a std::vector of tensors");
  for (const Tensor& element : *list) RETURN_IF_ERROR(AddValue(field, element, request));
  return absl::OkStatus();
}

absl::Status DecodeField(const Message& message, const FieldDescriptor& field,
                         wire::TensorDecoder& decoder, OpResult& result) {
  const Reflection& reflection = *message.GetReflection();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): recent protobuf gives a view.
  const std::string name(field.name());
  const auto decode = [&](const Message& tensor) {
    return decoder.Decode(name, static_cast<const v1::Tensor&>(tensor));
  };
  if (field.message_type() != v1::Tensor::descriptor()) {
    VisitNumbers(field, [&](auto access) {
      if (field.is_repeated()) return;
      result.tensors[name] = Tensor::Scalar((reflection.*access.get)(message, &field));
    });
  } else if (field.is_repeated()) {
    std::vector<Tensor>& list = result.lists[name];
    for (int i = 0; i < reflection.FieldSize(message, &field); ++i) {
      ASSIGN_OR_RETURN(list.emplace_back(),
                       decode(reflection.GetRepeatedMessage(message, &field, i)));
    }
  } else if (reflection.HasField(message, &field)) {
    ASSIGN_OR_RETURN(result.tensors[name], decode(reflection.GetMessage(message, &field)));
  }
  return absl::OkStatus();
}

// The RPC that takes `request`, or null if no service in the request's own file does.
const google::protobuf::MethodDescriptor* MethodTaking(const Descriptor& request) {
  for (int i = 0; i < request.file()->service_count(); ++i) {
    const google::protobuf::ServiceDescriptor& service = *request.file()->service(i);
    for (int j = 0; j < service.method_count(); ++j) {
      if (service.method(j)->input_type() == &request) return service.method(j);
    }
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<const OpField*> OpSchema::Find(std::string_view field) const {
  for (const OpField& each : fields) {
    if (each.name == field) return &each;
  }
  return InvalidArgument("{} has no field {}; it has {}", name, Quoted(field), JoinNames(fields));
}

absl::StatusOr<Request> OpSchema::Encode(const ByName<OpArgument>& arguments) const {
  // Pipeline steps never write, so every op is safe to retry.
  Request request = {{path.c_str(), Effect::kRead}, {}};
  for (const auto& [field_name, argument] : arguments) {
    ASSIGN_OR_RETURN(const OpField* const field, Find(field_name));
    RETURN_IF_ERROR(WithContext(field_name, AddArgument(*field, argument, request.message)));
  }
  return request;
}

absl::StatusOr<OpResult> OpSchema::Decode(const Reply& reply) const {
  const std::shared_ptr<Message> message = NewReplyMessage(*NewMessage(response));
  RETURN_IF_ERROR(ParseReply(reply, *message));
  wire::TensorDecoder decoder(message, wire::ShortLists::kRefuse);
  OpResult result;
  for (int i = 0; i < response->field_count(); ++i) {
    const absl::Status decoded = DecodeField(*message, *response->field(i), decoder, result);
    if (!decoded.ok()) return MalformedReply(decoded);
  }
  return result;
}

std::vector<OpSchema> OpsOf(const Descriptor& step) {
  std::vector<OpSchema> ops;
  const google::protobuf::OneofDescriptor& choice = *step.FindOneofByName("op");
  for (int i = 0; i < choice.field_count(); ++i) {
    const Descriptor& request = *choice.field(i)->message_type();
    const google::protobuf::MethodDescriptor* const method = MethodTaking(request);
    if (method == nullptr) continue;
    OpSchema op = {.name = std::string(choice.field(i)->name()),
                   .path = fmt::format("/{}/{}", std::string(method->service()->full_name()),
                                       std::string(method->name())),
                   .response = method->output_type()};
    AddFieldsOf(request, {}, op.fields);
    for (int j = 0; j < op.response->field_count(); ++j) {
      op.results.emplace_back(op.response->field(j)->name());
    }
    ops.push_back(std::move(op));
  }
  return ops;
}

std::span<const OpSchema> AllOps() {
  static const auto* const ops = new std::vector(OpsOf(*v1::Step::descriptor()));
  return *ops;
}

absl::StatusOr<const OpSchema*> FindOp(std::string_view name) {
  for (const OpSchema& op : AllOps()) {
    if (op.name == name) return &op;
  }
  return InvalidArgument("there is no op {}; there are {}", Quoted(name), JoinNames(AllOps()));
}

}  // namespace tensorops::client_internal
