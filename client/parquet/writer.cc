#include <arrow/array.h>
#include <arrow/array/builder_binary.h>
#include <arrow/array/builder_primitive.h>
#include <arrow/io/interfaces.h>
#include <arrow/record_batch.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/writer.h>
#include <parquet/exception.h>

#include <ranges>

#include "client/parquet/module.h"

namespace tensorops::pq {
namespace {

constexpr int64_t kRowGroupBytes = int64_t{32} << 20;

// It keeps the sink's first failure, and drops what comes after it.
class SinkStream final : public arrow::io::OutputStream {
 public:
  explicit SinkStream(Sink sink) : sink_(std::move(sink)) {}

  using OutputStream::Write;
  arrow::Status Write(const void* data, int64_t count) override {
    if (status_.ok()) status_ = sink_({static_cast<const char*>(data), static_cast<size_t>(count)});
    position_ += count;
    return arrow::Status::OK();
  }
  arrow::Result<int64_t> Tell() const override { return position_; }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

  const absl::Status& status() const { return status_; }
  void Abandon() { status_ = absl::CancelledError(); }

 private:
  const Sink sink_;
  absl::Status status_;
  int64_t position_ = 0;
};

std::shared_ptr<arrow::DataType> ArrowElementType(const ColumnSpec& column) {
  switch (column.dtype) {
    case DType::kBool:
      return arrow::boolean();
    case DType::kInt8:
      return arrow::int8();
    case DType::kInt16:
      return arrow::int16();
    case DType::kInt32:
      return arrow::int32();
    case DType::kInt64:
      return arrow::int64();
    case DType::kUint8:
      return arrow::uint8();
    case DType::kUint16:
      return arrow::uint16();
    case DType::kUint32:
      return arrow::uint32();
    case DType::kUint64:
      return arrow::uint64();
    case DType::kFloat:
      return arrow::float32();
    case DType::kDouble:
      return arrow::float64();
    default:
      return column.is_text ? arrow::utf8() : arrow::binary();
  }
}

// Numbers are not copied.
std::shared_ptr<arrow::ArrayData> ArrowElements(const ColumnSpec& column, Elements rows) {
  const auto size = static_cast<int64_t>(rows.count);
  std::shared_ptr<arrow::ArrayData> elements;
  if (column.dtype == DType::kString) {
    arrow::BinaryBuilder builder;
    const auto* const strings = reinterpret_cast<const std::string_view*>(rows.bytes.data());
    for (const std::string_view text : std::span(strings, rows.count)) {
      PARQUET_THROW_NOT_OK(builder.Append(text));
    }
    PARQUET_THROW_NOT_OK(builder.FinishInternal(&elements));
  } else if (column.dtype == DType::kBool) {
    arrow::BooleanBuilder builder;
    PARQUET_THROW_NOT_OK(
        builder.AppendValues(reinterpret_cast<const uint8_t*>(rows.bytes.data()), size));
    PARQUET_THROW_NOT_OK(builder.FinishInternal(&elements));
  } else {
    elements = std::make_shared<arrow::ArrayData>(
        nullptr, size, arrow::BufferVector{nullptr, std::make_shared<arrow::Buffer>(rows.bytes)},
        0);
  }
  elements->type = ArrowElementType(column);
  return elements;
}

class FileWriter final : public Writer {
 public:
  FileWriter(std::vector<ColumnSpec> columns, Sink sink)
      : columns_(std::move(columns)), stream_(std::make_shared<SinkStream>(std::move(sink))) {
    arrow::FieldVector fields;
    for (const ColumnSpec& column : columns_) {
      std::shared_ptr<arrow::DataType> type = ArrowElementType(column);
      for (const int64_t size : std::views::reverse(column.shape)) {
        type = arrow::fixed_size_list(type, static_cast<int32_t>(size));
      }
      fields.push_back(arrow::field(column.name, type,
                                    arrow::key_value_metadata({kRecordedKey}, {column.recorded})));
    }
    parquet::WriterProperties::Builder properties;
    properties.disable_dictionary()->enable_page_checksum()->compression(
        arrow::Compression::SNAPPY);
    PARQUET_ASSIGN_OR_THROW(
        file_, parquet::arrow::FileWriter::Open(
                   arrow::Schema(fields), arrow::system_memory_pool(), stream_, properties.build(),
                   parquet::ArrowWriterProperties::Builder().store_schema()->build()));
  }

  // Arrow writes a footer as it is destroyed, which would make a failed export look whole.
  ~FileWriter() override { stream_->Abandon(); }

  absl::Status Write(std::span<const Elements> columns) override {
    return Catching("written", [&] {
      if (group_bytes_ >= kRowGroupBytes) {
        PARQUET_THROW_NOT_OK(file_->NewBufferedRowGroup());
        group_bytes_ = 0;
      }
      arrow::ArrayDataVector arrays;
      for (size_t i = 0; i < columns.size(); ++i)
        arrays.push_back(ToArrow(columns_[i], columns[i]));
      const int64_t rows = arrays.front()->length;
      PARQUET_THROW_NOT_OK(
          file_->WriteRecordBatch(*arrow::RecordBatch::Make(file_->schema(), rows, arrays)));
      return stream_->status();
    });
  }

  absl::Status Finish() override {
    return Catching("written", [&] {
      PARQUET_THROW_NOT_OK(file_->Close());
      return stream_->status();
    });
  }

 private:
  std::shared_ptr<arrow::ArrayData> ToArrow(const ColumnSpec& column, Elements rows) {
    std::shared_ptr<arrow::ArrayData> array = ArrowElements(column, rows);
    group_bytes_ += array->buffers.back()->size();
    for (const int64_t size : std::views::reverse(column.shape)) {
      array =
          arrow::ArrayData::Make(arrow::fixed_size_list(array->type, static_cast<int32_t>(size)),
                                 array->length / size, {nullptr}, {array}, 0);
    }
    return array;
  }

  const std::vector<ColumnSpec> columns_;
  const std::shared_ptr<SinkStream> stream_;
  std::unique_ptr<parquet::arrow::FileWriter> file_;
  int64_t group_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> OpenWriter(std::vector<ColumnSpec> columns, Sink sink) {
  return Catching("written", [&]() -> absl::StatusOr<std::unique_ptr<Writer>> {
    return std::make_unique<FileWriter>(std::move(columns), std::move(sink));
  });
}

}  // namespace tensorops::pq
