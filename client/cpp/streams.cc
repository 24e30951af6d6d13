#include "client/cpp/streams.h"

#include <algorithm>
#include <utility>

#include "client/cpp/transport.h"
#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "tensorops/client.h"
#include "wire/entry_messages.h"
#include "wire/map_messages.h"
#include "wire/tensor_decoder.h"

namespace tensorops {
namespace {

using client_internal::Effect;
using client_internal::MalformedReply;
using client_internal::Stream;

constexpr client_internal::Method kImportMap{"/tensorops.v1.MapService/ImportMap", Effect::kWrite};
constexpr client_internal::Method kExportMap{"/tensorops.v1.MapService/ExportMap", Effect::kRead};

// Large enough to hide the cost of a message, and far below any limit that a server would set.
constexpr size_t kImportMessageBytes = kMiB / 2;

int64_t CountEntries(const std::optional<MapSpec>& spec, const Tensor& keys) {
  if (!spec) return 1;
  const size_t key_size = CountElements(spec->key.shape).value_or(0);
  return key_size == 0 ? 0 : static_cast<int64_t>(keys.size() / key_size);
}

// The number of rows that the batch can be split into. A batch that does not fit the spec counts as
// one, so that the server's error describes what the caller passed.
size_t CountRows(const std::optional<MapSpec>& spec, const TransferredEntries& entries) {
  const auto has_a_row_for_each = [&](const Tensor& tensor) {
    return tensor.rank() > 0 && tensor.shape()[0] == entries.keys.shape()[0];
  };
  const bool is_batch = spec && entries.keys.rank() > spec->key.shape.size() &&
                        has_a_row_for_each(entries.values) &&
                        (!entries.write_times || has_a_row_for_each(*entries.write_times));
  return is_batch ? static_cast<size_t>(entries.keys.shape()[0]) : 1;
}

size_t CountBytes(const Tensor& tensor) { return tensor.bytes().size() + TextBytes(tensor); }

// Halves the batch until its parts are small, which also copes with strings of uneven length.
absl::Status WriteInParts(Stream& stream, const TransferredEntries& entries, size_t rows) {
  if (rows > 1 && CountBytes(entries.keys) + CountBytes(entries.values) > kImportMessageBytes) {
    const auto write_rows = [&](size_t first, size_t count) {
      TransferredEntries part = {entries.keys.Rows(first, count), entries.values.Rows(first, count),
                                 entries.is_encoded};
      if (entries.write_times) part.write_times = entries.write_times->Rows(first, count);
      return WriteInParts(stream, part, count);
    };
    RETURN_IF_ERROR(write_rows(0, rows / 2));
    return write_rows(rows / 2, rows - rows / 2);
  }
  wire::MessageWriter request;
  request.AddMessage(v1::ImportMapRequest::kEntriesFieldNumber, wire::EncodeEntries(entries));
  return stream.Write(std::move(request));
}

template <typename Response>
absl::StatusOr<MapInfo> ReadInfo(Stream& stream) {
  Response response;
  RETURN_IF_ERROR(stream.Read(response).status());
  if (!response.has_info()) return MalformedReply(InvalidArgument("info is missing"));
  absl::StatusOr<MapInfo> info = wire::DecodeMapInfo(response.info());
  if (!info.ok()) return MalformedReply(info.status());
  return info;
}

// An asynchronous transfer hands its result to its Future as a reply, like any other call.
absl::StatusOr<MapInfo> DecodeTransferReply(const client_internal::Reply& reply) {
  v1::MapInfo info;
  RETURN_IF_ERROR(ParseReply(reply, info));
  return wire::DecodeMapInfo(info);
}

absl::Status Pump(const AsyncClient::EntrySource& source, const AsyncClient::EntrySink& sink,
                  const Cancellation& cancellation) {
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<MapEntries> entries, source());
    RETURN_IF_ERROR(cancellation.Check());
    if (!entries) return absl::OkStatus();
    RETURN_IF_ERROR(sink(*entries));
  }
}

}  // namespace

absl::Status client_internal::WriteEntries(Stream& stream, const std::optional<MapSpec>& spec,
                                           const TransferredEntries& entries) {
  return WriteInParts(stream, entries, CountRows(spec, entries));
}

absl::StatusOr<ImportStream> Client::ImportMap(const ImportHeader& header) const {
  v1::ImportMapRequest request;
  v1::ImportMapRequest::Header& fields = *request.mutable_header();
  fields.set_map_name(header.map_name);
  if (header.spec) *fields.mutable_spec() = wire::EncodeMapSpec(*header.spec);
  fields.set_replace(header.replace);
  fields.set_expected_map_id(header.expected_map_id);
  fields.set_allow_spec_change(header.allow_spec_change);
  if (header.options) *fields.mutable_options() = wire::EncodeMapOptions(*header.options);
  fields.set_staged(header.staged);
  fields.set_digest(header.digest);
  fields.set_position(header.position);
  const wire::MessageWriter first(request);
  return OpenWithRetries(route_, [&]() -> absl::StatusOr<ImportStream> {
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, OpenStream(route_, kImportMap));
    RETURN_IF_ERROR(stream->Write(first));
    return ImportStream(std::move(stream), header.spec);
  });
}

ImportStream::ImportStream(std::unique_ptr<Stream> stream, std::optional<MapSpec> spec)
    : stream_(std::move(stream)), spec_(std::move(spec)) {}
ImportStream::ImportStream(ImportStream&&) noexcept = default;
ImportStream& ImportStream::operator=(ImportStream&&) noexcept = default;
ImportStream::~ImportStream() = default;

absl::Status ImportStream::Write(const MapEntries& entries) {
  return WriteTransferred({entries.keys, entries.values});
}

absl::Status ImportStream::WriteTransferred(const TransferredEntries& entries) {
  entry_count_ += CountEntries(spec_, entries.keys);
  return WriteEntries(*stream_, spec_, entries);
}

absl::StatusOr<MapInfo> ImportStream::Commit() {
  v1::ImportMapRequest request;
  request.mutable_commit()->set_entry_count(entry_count_);
  RETURN_IF_ERROR(stream_->WriteLast(wire::MessageWriter(request)));
  absl::StatusOr<MapInfo> info = ReadInfo<v1::ImportMapResponse>(*stream_);
  RETURN_IF_ERROR(stream_->End());
  return info;
}

absl::StatusOr<ExportStream> Client::ExportMap(std::string_view map_name,
                                               const ExportOptions& options) const {
  v1::ExportMapRequest request;
  request.set_map_name(std::string(map_name));
  request.set_encoded(options.encoded);
  return OpenWithRetries(route_, [&]() -> absl::StatusOr<ExportStream> {
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, OpenStream(route_, kExportMap));
    RETURN_IF_ERROR(stream->WriteLast(wire::MessageWriter(request)));
    ASSIGN_OR_RETURN(MapInfo info, ReadInfo<v1::ExportMapResponse>(*stream));
    return ExportStream(std::move(stream), std::move(info));
  });
}

ExportStream::ExportStream(std::unique_ptr<Stream> stream, MapInfo info)
    : stream_(std::move(stream)), info_(std::move(info)) {}
ExportStream::ExportStream(ExportStream&&) noexcept = default;
ExportStream& ExportStream::operator=(ExportStream&&) noexcept = default;
ExportStream::~ExportStream() = default;

absl::StatusOr<std::optional<MapEntries>> ExportStream::Next() {
  ASSIGN_OR_RETURN(std::optional<TransferredEntries> entries, NextTransferred());
  if (!entries) return std::optional<MapEntries>();
  if (entries->is_encoded) {
    return absl::FailedPreconditionError("the rows come encoded; use NextTransferred");
  }
  return std::optional(MapEntries{std::move(entries->keys), std::move(entries->values)});
}

absl::StatusOr<std::optional<TransferredEntries>> ExportStream::NextTransferred() {
  const auto response = client_internal::NewReplyMessage<v1::ExportMapResponse>();
  ASSIGN_OR_RETURN(const bool received, stream_->Read(*response));
  if (!received) {
    if (entry_count_ == info_.size) return std::optional<TransferredEntries>();
    return Error(absl::StatusCode::kDataLoss,
                 "the export ended after {} entries, but the map has {}", entry_count_, info_.size);
  }
  wire::TensorDecoder decoder(response, wire::ShortLists::kRefuse);
  absl::StatusOr<TransferredEntries> entries = wire::DecodeEntries(response->entries(), decoder);
  if (!entries.ok()) return MalformedReply(entries.status());
  entry_count_ += CountEntries(info_.spec, entries->keys);
  return std::optional(*std::move(entries));
}

Future<MapInfo> AsyncClient::ImportMap(ImportHeader header, EntrySource source) const {
  auto transfer = [client = Client(route_), header = std::move(header), source = std::move(source)](
                      const Cancellation& cancellation) -> absl::StatusOr<wire::MessageWriter> {
    ASSIGN_OR_RETURN(ImportStream stream, client.ImportMap(header));
    const auto write = [&](const MapEntries& entries) { return stream.Write(entries); };
    RETURN_IF_ERROR(Pump(source, write, cancellation));
    ASSIGN_OR_RETURN(const MapInfo info, stream.Commit());
    return wire::MessageWriter(wire::EncodeMapInfo(info));
  };
  return {client_internal::StartOnThread(std::move(transfer)), DecodeTransferReply};
}

Future<MapInfo> AsyncClient::ExportMap(std::string map_name, EntrySink sink) const {
  auto transfer = [client = Client(route_), name = std::move(map_name), sink = std::move(sink)](
                      const Cancellation& cancellation) -> absl::StatusOr<wire::MessageWriter> {
    ASSIGN_OR_RETURN(ExportStream stream, client.ExportMap(name));
    RETURN_IF_ERROR(Pump([&] { return stream.Next(); }, sink, cancellation));
    return wire::MessageWriter(wire::EncodeMapInfo(stream.info()));
  };
  return {client_internal::StartOnThread(std::move(transfer)), DecodeTransferReply};
}

}  // namespace tensorops
