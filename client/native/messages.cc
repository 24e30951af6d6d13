#include "client/native/messages.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>
#include <nanobind/stl/string_view.h>
#include <utf8_validity.h>

#include <algorithm>

#include "client/cpp/shared_memory.h"
#include "client/native/arrays.h"
#include "client/native/tensor_message.h"
#include "core/base/status.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::native {
namespace {

namespace io = google::protobuf::io;
using google::protobuf::internal::WireFormatLite;

// The tags of a map entry's key and value.
constexpr uint32_t kKeyTag = 1 << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
constexpr uint32_t kValueTag = 2 << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED;

absl::Status Require(bool is_sound) {
  return is_sound ? absl::OkStatus() : InvalidArgument("a field is damaged or cut short");
}

// Runs `read` on just the contents of a field that has a length.
absl::Status ReadDelimited(io::CodedInputStream& input, absl::FunctionRef<absl::Status()> read) {
  int length = 0;
  RETURN_IF_ERROR(Require(input.ReadVarintSizeAsInt(&length) && length <= input.BytesUntilLimit()));
  const io::CodedInputStream::Limit outer = input.PushLimit(length);
  RETURN_IF_ERROR(read());
  return Require(input.CheckEntireMessageConsumedAndPopLimit(outer));
}

absl::StatusOr<Tensor> ReadTensor(io::CodedInputStream& input) {
  const auto message = std::make_shared<TensorMessage>();
  RETURN_IF_ERROR(ReadDelimited(input, [&] { return Require(message->Read(input)); }));
  return wire::TensorDecoder(message, wire::ShortLists::kRefuse)
      .Decode("tensor", message->fields(), message->content());
}

absl::Status ReadEntry(io::CodedInputStream& input, ByName<Tensor>& entries) {
  std::string name;
  std::optional<Tensor> value;
  while (const uint32_t tag = input.ReadTag()) {
    if (tag == kValueTag) {
      ASSIGN_OR_RETURN(value, ReadTensor(input));
    } else {
      RETURN_IF_ERROR(Require(tag == kKeyTag ? WireFormatLite::ReadString(&input, &name)
                                             : WireFormatLite::SkipField(&input, tag)));
    }
  }
  if (!utf8_range::IsStructurallyValid(name))
    return InvalidArgument("{} is not UTF-8", Quoted(name));
  if (!value) return InvalidArgument("{} has no tensor", Quoted(name));
  entries.insert_or_assign(entries.end(), std::move(name), *std::move(value));
  return absl::OkStatus();
}

absl::Status Split(io::CodedInputStream& input, const Layout& layout, SplitReply& reply) {
  reply.fields.resize(layout.fields.size());
  io::StringOutputStream plain_stream(&reply.plain);
  io::CodedOutputStream plain(&plain_stream);
  while (const uint32_t tag = input.ReadTag()) {
    const auto field = std::ranges::find(layout.fields, WireFormatLite::GetTagFieldNumber(tag),
                                         &Layout::Field::number);
    if (field == layout.fields.end() ||
        WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      RETURN_IF_ERROR(Require(WireFormatLite::SkipField(&input, tag, &plain)));
      continue;
    }
    SplitReply::Field& values = reply.fields[static_cast<size_t>(field - layout.fields.begin())];
    if (field->kind == Layout::Kind::kTensor) {
      ASSIGN_OR_RETURN(values.tensors.emplace_back(), ReadTensor(input));
      continue;
    }
    RETURN_IF_ERROR(ReadDelimited(input, [&] {
      return field->kind == Layout::Kind::kMessage
                 ? Split(input, field->inner, values.messages.emplace_back())
                 : ReadEntry(input, values.entries);
    }));
  }
  return Require(input.ConsumedEntireMessage());
}

absl::Status SplitWhole(const client_internal::Reply& reply, const Layout& layout,
                        SplitReply& split) {
  client_internal::ReplyStream stream(reply);
  io::CodedInputStream input(&stream.input());
  static_cast<void>(input.PushLimit(static_cast<int>(reply.bytes.size)));
  RETURN_IF_ERROR(Split(input, layout, split));
  if (reply.loan == nullptr) return absl::OkStatus();
  google::protobuf::Arena arena;
  auto& response = *google::protobuf::Arena::Create<v1::RunPipelineResponse>(&arena);
  RETURN_IF_ERROR(Require(response.ParseFromString(split.plain)));
  return client_internal::AddSharedOutputs(reply, response, split.fields.at(0).entries);
}

}  // namespace

Layout Layout::From(nb::handle fields) {
  Layout layout;
  for (const nb::handle field : fields) {
    Field& added = layout.fields.emplace_back(nb::cast<int>(field.attr("number")), Kind::kTensor);
    if (nb::cast<bool>(field.attr("is_map"))) {
      added.kind = Kind::kMapOfTensors;
    } else if (const nb::object inner = field.attr("inner"); !inner.is_none()) {
      added.kind = Kind::kMessage;
      added.inner = From(inner);
    }
  }
  return layout;
}

wire::MessageWriter ToMessage(nb::handle parts, const std::shared_ptr<Borrowed>& lender,
                              ByName<Tensor>* entries) {
  const auto plain = nb::cast<nb::bytes>(parts[0]);
  wire::MessageWriter message;
  message.AddEncoded({plain.c_str(), plain.size()});
  for (const nb::handle field : nb::cast<nb::list>(parts[1])) {
    const int number = nb::cast<int>(field[0]);
    const nb::object value = field[1];
    if (nb::isinstance<nb::tuple>(value)) {
      message.AddMessage(number, ToMessage(value, lender));
    } else if (!nb::isinstance<nb::dict>(value)) {
      message.AddTensor(number, ToTensor(value, lender));
    } else {
      for (const auto [key, array] : nb::borrow<nb::dict>(value)) {
        std::string_view name;
        if (!nb::try_cast(key, name)) throw nb::type_error("a tensor's name needs to be text");
        if (entries != nullptr) {
          entries->emplace(name, ToTensor(array, lender));
        } else {
          message.AddTensorEntry(number, name, ToTensor(array, lender));
        }
      }
    }
  }
  return message;
}

absl::StatusOr<SplitReply> SplitReply::From(const client_internal::Reply& reply,
                                            const Layout& layout) {
  RETURN_IF_ERROR(reply.status);
  SplitReply split;
  const absl::Status status = SplitWhole(reply, layout, split);
  if (!status.ok()) return client_internal::MalformedReply(status);
  return split;
}

nb::tuple SplitReply::ToParts(const Layout& layout) const {
  nb::list values;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (layout.fields[i].kind == Layout::Kind::kMapOfTensors) {
      nb::dict entries;
      for (const auto& [name, tensor] : fields[i].entries) {
        entries[nb::str(name.data(), name.size())] = ToArray(tensor);
      }
      values.append(entries);
      continue;
    }
    nb::list items;
    for (const Tensor& tensor : fields[i].tensors) items.append(ToArray(tensor));
    for (const SplitReply& message : fields[i].messages) {
      items.append(message.ToParts(layout.fields[i].inner));
    }
    values.append(items);
  }
  return nb::make_tuple(nb::bytes(plain.data(), plain.size()), values);
}

}  // namespace tensorops::native
