// Which tensor a column of a Parquet file holds.

#include <arrow/extension/fixed_shape_tensor.h>
#include <arrow/type.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/schema.h>
#include <parquet/schema.h>

#include <algorithm>

#include "client/parquet/module.h"

namespace tensorops::pq {
namespace {

using parquet::arrow::SchemaField;

struct ElementType {
  DType declared;
  DType stored = declared;
};

ElementType IntegerType(const parquet::IntLogicalType& type) {
  const bool is_signed = type.is_signed();
  const DType word = is_signed ? DType::kInt32 : DType::kUint32;
  switch (type.bit_width()) {
    case 8:
      return {is_signed ? DType::kInt8 : DType::kUint8, word};
    case 16:
      return {is_signed ? DType::kInt16 : DType::kUint16, word};
    case 32:
      return {word};
    default:
      return {is_signed ? DType::kInt64 : DType::kUint64};
  }
}

// Parquet has checked that the logical type suits the physical one.
std::optional<ElementType> ElementTypeOf(const parquet::ColumnDescriptor& column) {
  const parquet::LogicalType& logical = *column.logical_type();
  // Warehouses keep ids as decimals without a fraction.
  if (logical.is_decimal()) {
    return ElementType{column.type_scale() > 0 ? DType::kDouble : DType::kInt64, DType::kString};
  }
  if (logical.is_int()) return IntegerType(static_cast<const parquet::IntLogicalType&>(logical));
  if (logical.is_float16()) return ElementType{DType::kHalf};
  const auto if_plain = [&](DType dtype) {
    return logical.is_none() ? std::optional(ElementType{dtype}) : std::nullopt;
  };
  switch (column.physical_type()) {
    case parquet::Type::BOOLEAN:
      return if_plain(DType::kBool);
    case parquet::Type::INT32:
      return if_plain(DType::kInt32);
    case parquet::Type::INT64:
      return if_plain(DType::kInt64);
    case parquet::Type::FLOAT:
      return if_plain(DType::kFloat);
    case parquet::Type::DOUBLE:
      return if_plain(DType::kDouble);
    case parquet::Type::BYTE_ARRAY:
    case parquet::Type::FIXED_LEN_BYTE_ARRAY:
      if (logical.is_null() || logical.is_interval()) return std::nullopt;
      return ElementType{DType::kString};
    default:
      return std::nullopt;
  }
}

Leaf LeafOf(int index, const parquet::ColumnDescriptor& column, DType stored) {
  Leaf leaf = {index, stored, column.logical_type()->is_decimal(), column.max_definition_level()};
  int16_t level = leaf.present;
  for (const auto* node = column.schema_node().get(); node->parent(); node = node->parent()) {
    if (node->is_repeated()) leaf.lists.insert(leaf.lists.begin(), level);
    if (!node->is_required()) --level;
  }
  return leaf;
}

bool IsSparkVector(const SchemaField& field) {
  constexpr std::array kNames = {"type", "size", "indices", "values"};
  return std::ranges::equal(field.children, kNames, {},
                            [](const SchemaField& child) { return child.field->name(); });
}

// Follows lists and wrappers down to the elements. It leaves `dtype` absent at anything else.
void Descend(const SchemaField& node, const parquet::SchemaDescriptor& schema, Field& field) {
  // Parquet stores a duration as a bare integer, without its unit.
  if (node.field->type()->id() == arrow::Type::DURATION) return;
  if (node.is_leaf()) {
    const parquet::ColumnDescriptor& column = *schema.Column(node.column_index);
    if (const std::optional<ElementType> type = ElementTypeOf(column)) {
      field.elements = LeafOf(node.column_index, column, type->stored);
      if (field.elements.lists.size() == field.shape.size()) field.dtype = type->declared;
    }
    return;
  }
  const arrow::DataType* type = node.field->type().get();
  const auto* const tensor = dynamic_cast<const arrow::extension::FixedShapeTensorType*>(type);
  if (const auto* const extension = dynamic_cast<const arrow::ExtensionType*>(type)) {
    type = extension->storage_type().get();
  }
  const size_t outer_axes = field.shape.size();
  if (type->id() == arrow::Type::FIXED_SIZE_LIST) {
    field.shape.push_back(static_cast<const arrow::FixedSizeListType&>(*type).list_size());
  } else if (type->id() == arrow::Type::LIST || type->id() == arrow::Type::LARGE_LIST) {
    field.shape.push_back(-1);
  } else if (IsSparkVector(node)) {
    Field kinds = {.name = "", .type_name = "", .shape = field.shape};
    Descend(node.children.front(), schema, kinds);
    if (kinds.dtype != DType::kInt8) return;
    field.vector_kinds = kinds.elements;
  } else if (type->id() != arrow::Type::STRUCT || node.children.size() != 1) {
    // A struct of one field stands for that field: BigQuery wraps a list, and each element, in one.
    return;
  }
  Descend(node.children.back(), schema, field);
  if (tensor == nullptr) return;
  if (!std::ranges::is_sorted(tensor->permutation())) field.dtype.reset();
  field.shape.resize(outer_axes);
  field.shape.insert(field.shape.end(), tensor->shape().begin(), tensor->shape().end());
}

}  // namespace

Field Describe(const SchemaField& node, const parquet::SchemaDescriptor& schema) {
  Field field = {node.field->name(), node.field->type()->ToString()};
  if (const auto& metadata = node.field->metadata()) {
    field.recorded = metadata->Get(kRecordedKey).ValueOr("");
  }
  Descend(node, schema, field);
  return field;
}

}  // namespace tensorops::pq
