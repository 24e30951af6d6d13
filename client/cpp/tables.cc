#include <utility>

#include "client/cpp/streams.h"
#include "client/cpp/transport.h"
#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "tensorops/client.h"
#include "wire/table_messages.h"

namespace tensorops {
namespace {

constexpr client_internal::Method kLoadTable{"/tensorops.v1.TableService/LoadTable",
                                             client_internal::Effect::kWrite};
// Each column's part of a message is large enough to hide the cost of adding it to its map.
constexpr size_t kTableMessageBytes = 2 * kMiB;

// `tensors` are the keys and then the columns. It halves the rows until their message is small.
absl::Status WriteTableRows(client_internal::Stream& stream, const std::vector<Tensor>& tensors,
                            size_t first, size_t count) {
  using Rows = v1::LoadTableRequest::Rows;
  std::vector<Tensor> parts;
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    const Tensor& part = parts.emplace_back(tensor.Rows(first, count));
    bytes += part.bytes().size() + TextBytes(part);
  }
  if (count > 1 && bytes > kTableMessageBytes) {
    RETURN_IF_ERROR(WriteTableRows(stream, tensors, first, count / 2));
    return WriteTableRows(stream, tensors, first + count / 2, count - count / 2);
  }
  wire::MessageWriter rows;
  for (const Tensor& part : parts) {
    rows.AddTensor(&part == parts.data() ? Rows::kKeysFieldNumber : Rows::kColumnsFieldNumber,
                   part);
  }
  wire::MessageWriter request;
  request.AddMessage(v1::LoadTableRequest::kRowsFieldNumber, std::move(rows));
  return stream.Write(std::move(request));
}

}  // namespace

absl::StatusOr<TableStream> Client::LoadTable(const TableHeader& header) const {
  v1::LoadTableRequest request;
  v1::LoadTableRequest::Header& fields = *request.mutable_header();
  fields.set_table_name(header.table_name);
  *fields.mutable_schema() = wire::EncodeTableSchema(header.schema);
  fields.set_replace(header.replace);
  fields.set_allow_spec_change(header.allow_spec_change);
  fields.set_allow_empty(header.allow_empty);
  fields.set_position(header.position);
  const wire::MessageWriter first(request);
  return OpenWithRetries(route_, [&]() -> absl::StatusOr<TableStream> {
    ASSIGN_OR_RETURN(auto stream, OpenStream(route_, kLoadTable));
    RETURN_IF_ERROR(stream->Write(first));
    return TableStream(std::move(stream), header.schema);
  });
}

TableStream::TableStream(std::unique_ptr<client_internal::Stream> stream, TableSchema schema)
    : stream_(std::move(stream)), schema_(std::move(schema)) {}
TableStream::TableStream(TableStream&&) noexcept = default;
TableStream& TableStream::operator=(TableStream&&) noexcept = default;
TableStream::~TableStream() = default;

absl::Status TableStream::Write(const TableRows& rows) {
  if (rows.keys.rank() != 1 || rows.columns.size() != schema_.columns.size()) {
    return InvalidArgument("the rows need a vector of keys and {} columns, but have {} and {}",
                           schema_.columns.size(), TypeText(rows.keys), rows.columns.size());
  }
  std::vector<Tensor> tensors = {rows.keys};
  for (const TableColumn& column : schema_.columns) {
    const auto given = rows.columns.find(column.name);
    if (given == rows.columns.end() || given->second.rank() == 0 ||
        given->second.shape()[0] != rows.keys.shape()[0]) {
      return InvalidArgument("column {} needs a row for each key", Quoted(column.name));
    }
    absl::StatusOr<Tensor> values = ConvertNumbers(given->second, column.spec.dtype);
    RETURN_IF_ERROR(WithContext("column " + Quoted(column.name), values.status()));
    tensors.push_back(*std::move(values));
  }
  row_count_ += rows.keys.shape()[0];
  return WriteTableRows(*stream_, tensors, 0, rows.keys.size());
}

absl::StatusOr<TableInfo> TableStream::Commit() {
  v1::LoadTableRequest request;
  request.mutable_commit()->set_row_count(row_count_);
  RETURN_IF_ERROR(stream_->WriteLast(wire::MessageWriter(request)));
  v1::LoadTableResponse response;
  RETURN_IF_ERROR(stream_->Read(response).status());
  RETURN_IF_ERROR(stream_->End());
  absl::StatusOr<TableInfo> info = wire::DecodeTableInfo(response.info());
  if (!info.ok()) return client_internal::MalformedReply(info.status());
  return info;
}

}  // namespace tensorops
