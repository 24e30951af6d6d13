// The two kinds of .pb file. A tensor is one serialized TensorProto. A map is the messages of its
// ExportMap stream, each after its length as a varint, which holds any map exactly.

#include <google/protobuf/io/coded_stream.h>

#include <limits>

#include "client/formats/files.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"
#include "wire/entry_messages.h"
#include "wire/map_messages.h"
#include "wire/message_writer.h"
#include "wire/tensor_decoder.h"

namespace tensorops::cli {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr size_t kLongestMessage = std::numeric_limits<int>::max();
constexpr size_t kLongestVarint = 10;
// A few bytes can describe a terabyte of one repeated value.
constexpr size_t kPaddingLimitBytes = 256 * kMiB;

std::string Varint(uint64_t value) {
  uint8_t bytes[kLongestVarint];
  return {bytes, CodedOutputStream::WriteVarint64ToArray(value, bytes)};
}

bool Parse(std::string_view bytes, google::protobuf::MessageLite& message) {
  return bytes.size() <= kLongestMessage &&
         message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

absl::Status NotAMap() {
  return InvalidArgument(
      "it is not a map as `map export` writes it; tensors are loaded with --keys and --values");
}

// Null at the end of the file.
absl::StatusOr<std::shared_ptr<v1::ExportMapResponse>> ReadPart(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(kLongestVarint));
  if (start.empty()) return std::shared_ptr<v1::ExportMapResponse>();
  CodedInputStream prefix(reinterpret_cast<const uint8_t*>(start.data()),
                          static_cast<int>(start.size()));
  uint64_t length = 0;
  if (!prefix.ReadVarint64(&length) || length > kLongestMessage) return NotAMap();
  RETURN_IF_ERROR(input.Read(static_cast<size_t>(prefix.CurrentPosition())).status());
  ASSIGN_OR_RETURN(const std::string_view bytes, input.ReadExactly(length));
  auto part = std::make_shared<v1::ExportMapResponse>();
  if (!Parse(bytes, *part)) return NotAMap();
  return part;
}

class ProtoWriter final : public TensorWriter {
 public:
  explicit ProtoWriter(Output& output) : output_(output) {}

  absl::Status Write(const Tensor& rows) override {
    if (rows.dtype() != DType::kString) return output_.Write(rows.bytes());
    // Messages that follow one another parse as one, with their lists joined.
    v1::Tensor more;
    for (const std::string_view text : rows.values<std::string_view>()) {
      more.add_string_val(text.data(), text.size());
    }
    return output_.Write(more.SerializeAsString());
  }

 private:
  Output& output_;
};

class ProtoMapWriter final : public MapWriter {
 public:
  explicit ProtoMapWriter(Output& output) : output_(output) {}

  absl::Status Write(const MapEntries& entries) override {
    return WriteTransferred({entries.keys, entries.values});
  }

  absl::Status WriteTransferred(const TransferredEntries& entries) override {
    wire::MessageWriter part;
    part.AddMessage(v1::ExportMapResponse::kEntriesFieldNumber, wire::EncodeEntries(entries));
    return WritePart(std::move(part).Flatten());
  }

  absl::Status WritePart(std::string_view bytes) {
    RETURN_IF_ERROR(output_.Write(Varint(bytes.size())));
    return output_.Write(bytes);
  }

 private:
  Output& output_;
};

StatusOrPtr<TensorReader> MakeProtoReader(Input& input, const ReadOptions&,
                                          const Selection& selection) {
  ASSIGN_OR_RETURN(const std::string_view bytes, input.ReadRest());
  const auto message = std::make_shared<v1::Tensor>();
  if (!Parse(bytes, *message)) return InvalidArgument("it is not a serialized TensorProto");
  // TensorFlow writes a constant tensor as one value. Keys made up that way would be wrong ones.
  const auto short_lists =
      selection.type.is_key ? wire::ShortLists::kRefuse : wire::ShortLists::kPad;
  const Budget budget(bytes.size() * sizeof(std::string_view) + kPaddingLimitBytes);
  ASSIGN_OR_RETURN(Tensor whole,
                   wire::TensorDecoder(message, short_lists, budget).Decode("tensor", *message));
  return {std::make_unique<OneBatchReader>(std::move(whole))};
}

StatusOrPtr<TensorWriter> MakeProtoWriter(Output& output, const TensorSpec& spec) {
  v1::Tensor fields;
  fields.set_dtype(static_cast<v1::DataType>(spec.dtype));
  v1::TensorShape& shape = *fields.mutable_tensor_shape();
  for (const int64_t size : spec.shape) shape.add_dim()->set_size(size);
  std::string start = fields.SerializeAsString();

  ASSIGN_OR_RETURN(const size_t size, CountElements(spec.shape));
  if (spec.dtype != DType::kString && size != 0) {
    if (size > kLongestMessage / ElementBytes(spec.dtype)) {
      return InvalidArgument("a TensorProto holds at most 2 GiB; use npy");
    }
    constexpr int kLengthDelimited = 2;
    start += Varint(v1::Tensor::kTensorContentFieldNumber << 3 | kLengthDelimited);
    start += Varint(size * ElementBytes(spec.dtype));
  }
  RETURN_IF_ERROR(output.Write(start));
  return {std::make_unique<ProtoWriter>(output)};
}

// Refuses a file that is cut short, even between messages.
absl::Status ReadProtoMap(Input& input, const ReadOptions&, const MapSelection& selection,
                          MapSink& sink) {
  if (selection.keys.type.dtype || selection.values.type.dtype) {
    return InvalidArgument("a .pb map keeps its own types; drop --key-type and --value-type");
  }
  ASSIGN_OR_RETURN(auto part, ReadPart(input));
  if (!part) return absl::OkStatus();
  if (!part->has_info()) return NotAMap();
  ASSIGN_OR_RETURN(const MapInfo info, wire::DecodeMapInfo(part->info()));
  sink.TakeSummary({"an export", "its keys", "its values"});
  if (part->info().has_options()) {
    // Decoding refuses an unknown option, since ignoring it could change what the rows mean.
    ASSIGN_OR_RETURN(const MapOptions options, wire::DecodeMapOptions(part->info().options()));
    sink.TakeOptions(options);
  }
  sink.TakePosition(info.position);
  RETURN_IF_ERROR(sink.Begin(info.spec));

  uint64_t count = 0;
  while (true) {
    ASSIGN_OR_RETURN(part, ReadPart(input));
    if (!part) break;
    wire::TensorDecoder decoder(part, wire::ShortLists::kRefuse);
    ASSIGN_OR_RETURN(const TransferredEntries entries,
                     wire::DecodeEntries(part->entries(), decoder));
    count += info.spec ? CountRows(entries.keys) : 1;
    RETURN_IF_ERROR(sink.WriteTransferred(entries));
  }
  if (count == static_cast<uint64_t>(info.size)) return absl::OkStatus();
  return InvalidArgument("it ends after {} entries, but the map had {}", count, info.size);
}

StatusOrPtr<MapWriter> MakeProtoMapWriter(Output& output, const MapInfo& info) {
  v1::ExportMapResponse part;
  *part.mutable_info() = wire::EncodeMapInfo(info);
  // Options are written even if empty, so that a load does not inherit those of the replaced map.
  part.mutable_info()->mutable_options();
  auto writer = std::make_unique<ProtoMapWriter>(output);
  RETURN_IF_ERROR(writer->WritePart(part.SerializeAsString()));
  return {std::move(writer)};
}

}  // namespace

const Format kProto = {
    .name = "pb",
    .is_binary = true,
    .holds_untyped_maps = true,
    .keeps_encoded_rows = true,
    // The tag of a TensorProto's dtype.
    .recognises = [](const Sample& sample) { return sample.bytes.starts_with('\x08'); },
    .read_tensor = MakeProtoReader,
    .write_tensor = MakeProtoWriter,
    .read_map = ReadProtoMap,
    .write_map = MakeProtoMapWriter};

}  // namespace tensorops::cli
