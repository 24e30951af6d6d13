#include "client/cpp/messages.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <deque>
#include <span>

#include "core/base/status.h"

namespace tensorops::client_internal {
namespace {

namespace io = google::protobuf::io;

// Gives `read` the pieces as one stream.
template <typename Read>
auto ReadPieces(std::span<const std::string_view> pieces, Read read) {
  if (pieces.size() == 1) {
    io::ArrayInputStream only(pieces[0].data(), static_cast<int>(pieces[0].size()));
    return read(only);
  }
  std::deque<io::ArrayInputStream> arrays;
  std::vector<io::ZeroCopyInputStream*> streams;
  streams.reserve(pieces.size());
  for (const std::string_view piece : pieces) {
    streams.push_back(&arrays.emplace_back(piece.data(), static_cast<int>(piece.size())));
  }
  io::ConcatenatingInputStream all(streams.data(), static_cast<int>(streams.size()));
  return read(all);
}

}  // namespace

absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message) {
  RETURN_IF_ERROR(reply.status);
  const bool parsed = ReadPieces(reply.bytes.pieces, [&](io::ZeroCopyInputStream& stream) {
    return message.ParseFromZeroCopyStream(&stream);
  });
  if (parsed) return absl::OkStatus();
  return MalformedReply(InvalidArgument("it is not a {}", std::string(message.GetTypeName())));
}

absl::Status MalformedReply(const absl::Status& cause) {
  return Error(absl::StatusCode::kInternal, "the server's reply is malformed: {}",
               MessageOf(cause));
}

CheckedFields::CheckedFields(const google::protobuf::Descriptor& type) {
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *type.field(i);
    CheckedFields inner =
        field.message_type() ? CheckedFields(*field.message_type()) : CheckedFields();
    if (field.number() >= wire::kFirstCheckedField || !inner.fields_.empty()) {
      fields_.push_back({field.number(), std::string(field.name()), std::move(inner)});
    }
  }
}

std::string_view CheckedFields::FindIn(const wire::MessageWriter& request) const {
  if (fields_.empty()) return {};
  return ReadPieces(request.pieces(), [&](io::ZeroCopyInputStream& stream) {
    io::CodedInputStream input(&stream);
    return FindIn(input);
  });
}

std::string_view CheckedFields::FindIn(io::CodedInputStream& input) const {
  using google::protobuf::internal::WireFormatLite;
  while (const uint32_t tag = input.ReadTag()) {
    const auto field = std::find_if(fields_.begin(), fields_.end(), [&](const Field& each) {
      return each.number == WireFormatLite::GetTagFieldNumber(tag);
    });
    if (field == fields_.end()) {
      if (!WireFormatLite::SkipField(&input, tag)) break;
      continue;
    }
    if (field->number >= wire::kFirstCheckedField) return field->name;
    const io::CodedInputStream::Limit outer = input.ReadLengthAndPushLimit();
    if (const std::string_view found = field->inner.FindIn(input); !found.empty()) return found;
    input.PopLimit(outer);
  }
  return {};
}

}  // namespace tensorops::client_internal
