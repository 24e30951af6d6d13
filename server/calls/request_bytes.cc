#include "server/calls/request_bytes.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message.h>

#include <algorithm>
#include <deque>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

namespace io = google::protobuf::io;
using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

enum WireType : uint32_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// What protobuf's objects take, rounded up, with malloc's share and a repeated field's pointer.
constexpr size_t kMessageBytes = 48;
constexpr size_t kMemberBytes = 24;
constexpr size_t kStringBytes = 72;
constexpr size_t kUnknownFieldBytes = 32;

template <typename Use>
auto WithStream(const wire::ReceivedBytes& bytes, Use use) {
  std::deque<io::ArrayInputStream> arrays;
  absl::InlinedVector<io::ZeroCopyInputStream*, 2> streams;
  for (const std::string_view piece : bytes.pieces) {
    streams.push_back(&arrays.emplace_back(piece.data(), static_cast<int>(piece.size())));
  }
  io::ConcatenatingInputStream stream(streams.data(), static_cast<int>(streams.size()));
  return use(stream);
}

WireType WireTypeOf(const FieldDescriptor& field) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_DOUBLE:
    case FieldDescriptor::TYPE_FIXED64:
    case FieldDescriptor::TYPE_SFIXED64:
      return kFixed64;
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_FIXED32:
    case FieldDescriptor::TYPE_SFIXED32:
      return kFixed32;
    case FieldDescriptor::TYPE_STRING:
    case FieldDescriptor::TYPE_BYTES:
    case FieldDescriptor::TYPE_MESSAGE:
      return kDelimited;
    default:
      return kVarint;
  }
}

size_t ScalarBytes(const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return 1;
    case FieldDescriptor::CPPTYPE_INT64:
    case FieldDescriptor::CPPTYPE_UINT64:
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return 8;
    default:
      return 4;
  }
}

// Each method gives false for malformed bytes, and also once the total has passed the limit.
class Meter {
 public:
  Meter(io::CodedInputStream& input, size_t limit) : input_(input), limit_(limit) {}

  size_t total() const { return total_; }
  // The checked field that stopped the walk, if one did.
  const std::string& unknown_field() const { return unknown_field_; }

  bool MeasureMessage(const Descriptor& type, int length) {
    if (!input_.IncrementRecursionDepth()) return false;
    const io::CodedInputStream::Limit outer = input_.PushLimit(length);
    total_ += kMessageBytes + kMemberBytes * static_cast<size_t>(type.field_count());
    while (input_.BytesUntilLimit() > 0) {
      if (total_ > limit_ || !MeasureField(type)) return false;
    }
    input_.PopLimit(outer);
    input_.DecrementRecursionDepth();
    return true;
  }

 private:
  bool MeasureField(const Descriptor& type) {
    const uint32_t tag = input_.ReadTag();
    if (tag >> 3 == 0) return false;
    const FieldDescriptor* const field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    if (field == nullptr && tag >> 3 >= wire::kFirstCheckedField &&
        type.file()->package() == "tensorops.v1") {
      unknown_field_ = fmt::format("field {} of {}", tag >> 3, std::string(type.full_name()));
      return false;
    }
    const uint32_t wire_type = tag & 7;
    if (wire_type == kDelimited) return MeasureDelimited(field);

    // A field with the wrong wire type is kept as an unknown one.
    const bool known = field != nullptr && WireTypeOf(*field) == wire_type;
    total_ += known ? ScalarBytes(*field) : kUnknownFieldBytes;
    if (uint64_t ignored = 0; wire_type == kVarint) return input_.ReadVarint64(&ignored);
    // Groups are refused: nothing that we serve has them.
    return (wire_type == kFixed32 && input_.Skip(4)) || (wire_type == kFixed64 && input_.Skip(8));
  }

  bool MeasureDelimited(const FieldDescriptor* field) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length) || length > input_.BytesUntilLimit()) return false;
    if (field != nullptr && field->message_type() != nullptr) {
      return MeasureMessage(*field->message_type(), length);
    }
    const bool packed = field != nullptr && field->is_packable();
    if (packed && WireTypeOf(*field) == kVarint) return MeasureVarints(length, ScalarBytes(*field));
    total_ += static_cast<size_t>(length);
    if (!packed) total_ += kStringBytes;
    if (!packed && (field == nullptr || WireTypeOf(*field) != kDelimited)) {
      total_ += kUnknownFieldBytes;
    }
    return input_.Skip(length);
  }

  // Each varint has exactly one byte without the top bit.
  bool MeasureVarints(int length, size_t bytes_each) {
    while (length > 0) {
      const void* data = nullptr;
      int size = 0;
      if (!input_.GetDirectBufferPointer(&data, &size)) return false;
      size = std::min(size, length);
      const auto* const bytes = static_cast<const uint8_t*>(data);
      const auto count = std::count_if(bytes, bytes + size, [](uint8_t b) { return b < 0x80; });
      total_ += static_cast<size_t>(count) * bytes_each;
      if (!input_.Skip(size)) return false;
      length -= size;
    }
    return true;
  }

  io::CodedInputStream& input_;
  const size_t limit_;
  size_t total_ = 0;
  std::string unknown_field_;
};

}  // namespace

absl::StatusOr<size_t> MeasureParsed(const wire::ReceivedBytes& bytes, const Descriptor& type,
                                     size_t limit) {
  return WithStream(bytes, [&](io::ZeroCopyInputStream& stream) -> absl::StatusOr<size_t> {
    io::CodedInputStream input(&stream);
    Meter meter(input, limit);
    if (meter.MeasureMessage(type, static_cast<int>(bytes.size)) || meter.total() > limit) {
      return meter.total();
    }
    if (!meter.unknown_field().empty()) {
      return Error(absl::StatusCode::kUnimplemented,
                   "the request has {}, which this server is too old to know; upgrade it",
                   meter.unknown_field());
    }
    return InvalidArgument("the request is not a valid {}: it is malformed near byte {} of {}",
                           std::string(type.full_name()), input.CurrentPosition(), bytes.size);
  });
}

absl::Status ParseInto(const wire::ReceivedBytes& bytes, google::protobuf::Message& message) {
  const bool parsed = WithStream(bytes, [&](io::ZeroCopyInputStream& stream) {
    return message.ParseFromZeroCopyStream(&stream);
  });
  if (parsed) return absl::OkStatus();
  return InvalidArgument(
      "the request is not a valid {}: a packed list is malformed, or a string is not UTF-8",
      std::string(message.GetTypeName()));
}

}  // namespace tensorops::server
