#include "client/native/tensor_message.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <cstring>

#include "core/base/memory.h"

namespace tensorops::native {

bool TensorMessage::Read(google::protobuf::io::CodedInputStream& input) {
  constexpr int kLargeBytes = 128 * kKiB;
  if (input.BytesUntilLimit() < kLargeBytes) {
    const bool is_sound = fields_.MergeFromCodedStream(&input);
    content_ = fields_.tensor_content();
    return is_sound;
  }
  std::string other_fields;
  return ReadLarge(input, other_fields) && fields_.MergeFromString(other_fields) &&
         (!has_strings_ || fields_.dtype() == v1::DT_STRING);
}

bool TensorMessage::ReadLarge(google::protobuf::io::CodedInputStream& input,
                              std::string& other_fields) {
  using google::protobuf::internal::WireFormatLite;
  using google::protobuf::io::CodedOutputStream;
  constexpr auto kDelimited = WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
  constexpr uint32_t kContentTag = v1::Tensor::kTensorContentFieldNumber << 3 | kDelimited;
  constexpr uint32_t kStringTag = v1::Tensor::kStringValFieldNumber << 3 | kDelimited;

  google::protobuf::io::StringOutputStream others_stream(&other_fields);
  CodedOutputStream others(&others_stream);
  // The elements and their lengths take no more than they do in the message.
  buffer_ = AllocateBuffer(static_cast<size_t>(input.BytesUntilLimit()));
  size_t used = 0;
  std::string lengths;
  bool has_content = false;
  while (const uint32_t tag = input.ReadTag()) {
    if (tag != kContentTag && tag != kStringTag) {
      if (!WireFormatLite::SkipField(&input, tag, &others)) return false;
      continue;
    }
    (tag == kContentTag ? has_content : has_strings_) = true;
    if (tag == kContentTag) used = 0;
    int size = 0;
    if ((has_content && has_strings_) || !input.ReadVarintSizeAsInt(&size) ||
        size > input.BytesUntilLimit() || !input.ReadRaw(buffer_.get() + used, size)) {
      return false;
    }
    used += static_cast<size_t>(size);
    if (!has_strings_) continue;
    uint8_t varint[5];
    const uint8_t* const end =
        CodedOutputStream::WriteVarint32ToArray(static_cast<uint32_t>(size), varint);
    lengths.append(reinterpret_cast<const char*>(varint), static_cast<size_t>(end - varint));
  }
  if (has_strings_) {
    std::memmove(buffer_.get() + lengths.size(), buffer_.get(), used);
    lengths.copy(buffer_.get(), lengths.size());
  }
  content_ = {buffer_.get(), lengths.size() + used};
  return true;
}

}  // namespace tensorops::native
