#include "wire/table_messages.h"

#include "core/base/status.h"
#include "wire/map_messages.h"
#include "wire/tensor_decoder.h"

namespace tensorops::wire {

v1::TableSchema EncodeTableSchema(const TableSchema& schema) {
  v1::TableSchema message;
  message.set_key(schema.key);
  message.set_key_dtype(static_cast<v1::DataType>(schema.key_dtype));
  for (const TableColumn& column : schema.columns) {
    v1::TableSchema::Column& encoded = *message.add_columns();
    encoded.set_name(column.name);
    EncodeTensorSpec(column.spec, *encoded.mutable_spec());
    if (column.fill) encoded.set_fill(*column.fill);
  }
  return message;
}

absl::StatusOr<TableSchema> DecodeTableSchema(const v1::TableSchema& message) {
  TableSchema schema{message.key()};
  ASSIGN_OR_RETURN(schema.key_dtype, DecodeDType("key_dtype", message.key_dtype()));
  for (const v1::TableSchema::Column& column : message.columns()) {
    ASSIGN_OR_RETURN(
        const TensorSpec spec,
        DecodeTensorSpec("the dtype of column " + Quoted(column.name()), column.spec()));
    schema.columns.push_back({column.name(), spec});
    if (column.has_fill()) schema.columns.back().fill = column.fill();
  }
  return schema;
}

v1::TableInfo EncodeTableInfo(const TableInfo& info) {
  v1::TableInfo message;
  message.set_name(info.name);
  *message.mutable_schema() = EncodeTableSchema(info.schema);
  message.mutable_map_names()->Assign(info.map_names.begin(), info.map_names.end());
  message.set_size(info.size);
  message.set_position(info.position);
  return message;
}

absl::StatusOr<TableInfo> DecodeTableInfo(const v1::TableInfo& message) {
  ASSIGN_OR_RETURN(TableSchema schema, DecodeTableSchema(message.schema()));
  if (message.map_names_size() != message.schema().columns_size()) {
    return InvalidArgument("map_names lacks one for each column");
  }
  return TableInfo{message.name(),
                   std::move(schema),
                   {message.map_names().begin(), message.map_names().end()},
                   message.size(),
                   message.position()};
}

}  // namespace tensorops::wire
