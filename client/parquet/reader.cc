#include <arrow/buffer.h>
#include <arrow/io/interfaces.h>
#include <arrow/memory_pool.h>
#include <arrow/util/decimal.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/schema.h>
#include <parquet/column_reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <utility>

#include "client/parquet/module.h"

namespace tensorops::pq {
namespace {

class SourceFile final : public arrow::io::RandomAccessFile {
 public:
  SourceFile(Source source, arrow::MemoryPool& pool) : source_(std::move(source)), pool_(pool) {}

  arrow::Result<int64_t> GetSize() override { return static_cast<int64_t>(source_.size); }
  arrow::Result<int64_t> Tell() const override { return position_; }
  arrow::Status Seek(int64_t position) override {
    position_ = position;
    return arrow::Status::OK();
  }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

  arrow::Result<int64_t> Read(int64_t count, void* out) override {
    count = Available(count);
    const absl::Status read = source_.read_at(
        static_cast<uint64_t>(position_), {static_cast<char*>(out), static_cast<size_t>(count)});
    if (!read.ok()) return arrow::Status::IOError(MessageOf(read));
    position_ += count;
    return count;
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t count) override {
    ARROW_ASSIGN_OR_RAISE(auto buffer, arrow::AllocateBuffer(Available(count), &pool_));
    ARROW_RETURN_NOT_OK(Read(buffer->size(), buffer->mutable_data()));
    return buffer;
  }

 private:
  int64_t Available(int64_t count) const {
    if (position_ < 0) return 0;
    return std::max<int64_t>(0, std::min(count, static_cast<int64_t>(source_.size) - position_));
  }

  const Source source_;
  arrow::MemoryPool& pool_;
  int64_t position_ = 0;
};

// Plain digits with a point, where Arrow's own text may have an exponent.
std::string DecimalText(std::string digits, int scale) {
  if (scale <= 0) return digits;
  if (scale > arrow::Decimal256::kMaxScale) throw parquet::ParquetException("too many decimals");
  const size_t sign = digits.starts_with('-') ? 1 : 0;
  const auto places = static_cast<size_t>(scale);
  digits.insert(sign, places + 1 - std::min(places + 1, digits.size() - sign), '0');
  return digits.insert(digits.size() - places, ".");
}

std::string DigitsOf(std::string_view big_endian) {
  PARQUET_ASSIGN_OR_THROW(
      const arrow::Decimal256 number,
      arrow::Decimal256::FromBigEndian(reinterpret_cast<const uint8_t*>(big_endian.data()),
                                       static_cast<int32_t>(big_endian.size())));
  return number.ToIntegerString();
}

// Reads a leaf whose physical type is `Physical` through all the row groups.
template <typename Physical>
class TypedLeafReader final : public LeafReader {
 public:
  TypedLeafReader(parquet::ParquetFileReader& file, Leaf leaf, size_t run_size)
      : file_(file),
        leaf_(std::move(leaf)),
        column_(*file.metadata()->schema()->Column(leaf_.index)),
        run_size_(static_cast<int64_t>(run_size)),
        definitions_(leaf_.present > 0 ? run_size : 0),
        repetitions_(leaf_.lists.empty() ? 0 : run_size),
        values_(std::make_unique_for_overwrite<Value[]>(run_size)) {}

  absl::StatusOr<Run> Next() override {
    return Catching("read", [&]() -> absl::StatusOr<Run> { return Read(); });
  }

 private:
  using Value = typename Physical::c_type;

  Run Read() {
    while (!chunk_ || !chunk_->HasNext()) {
      if (next_group_ == file_.metadata()->num_row_groups()) return {};
      chunk_ = std::static_pointer_cast<parquet::TypedColumnReader<Physical>>(
          file_.RowGroup(next_group_++)->Column(leaf_.index));
    }
    int64_t value_count = 0;
    const auto size = static_cast<size_t>(chunk_->ReadBatch(
        run_size_, definitions_.data(), repetitions_.data(), values_.get(), &value_count));
    if (size == 0) throw parquet::ParquetException("a page has no values");
    // With a delta encoding, Arrow gives what a damaged page has and does not complain.
    const auto is_present = [&](int16_t level) { return level == leaf_.present; };
    const auto definitions = std::span(definitions_).first(definitions_.empty() ? 0 : size);
    if (std::cmp_not_equal(value_count, size) &&
        value_count != std::ranges::count_if(definitions, is_present)) {
      throw parquet::ParquetException("a page has fewer values than its levels promise");
    }
    const std::span<const Value> values(values_.get(), static_cast<size_t>(value_count));
    return {size,
            definitions,
            {repetitions_.data(), repetitions_.empty() ? 0 : size},
            LayOut(values),
            values.size()};
  }

  const char* LayOut(std::span<const Value> values) {
    views_.clear();
    texts_.clear();
    for (size_t i = 0; i < (std::is_class_v<Value> || leaf_.is_decimal ? values.size() : 0); ++i) {
      if constexpr (std::is_class_v<Value>) {
        views_.push_back(BytesOf(values[i]));
        if (leaf_.is_decimal) texts_.push_back(DigitsOf(views_.back()));
      } else {
        texts_.push_back(fmt::to_string(values[i]));
      }
    }
    if (leaf_.is_decimal) {
      for (std::string& text : texts_) text = DecimalText(std::move(text), column_.type_scale());
      views_.assign(texts_.begin(), texts_.end());
    }
    if (leaf_.stored == DType::kString) return reinterpret_cast<const char*>(views_.data());
    if (leaf_.stored != DType::kHalf) return reinterpret_cast<const char*>(values.data());
    std::string& halves = texts_.emplace_back();
    for (const std::string_view half : views_) halves += half;
    return halves.data();
  }

  static std::string_view BytesOf(const parquet::ByteArray& value) {
    return {reinterpret_cast<const char*>(value.ptr), value.len};
  }
  std::string_view BytesOf(const parquet::FixedLenByteArray& value) const {
    return {reinterpret_cast<const char*>(value.ptr), static_cast<size_t>(column_.type_length())};
  }

  parquet::ParquetFileReader& file_;
  const Leaf leaf_;
  const parquet::ColumnDescriptor& column_;
  const int64_t run_size_;
  int next_group_ = 0;
  std::shared_ptr<parquet::TypedColumnReader<Physical>> chunk_;
  std::vector<int16_t> definitions_;
  std::vector<int16_t> repetitions_;
  const std::unique_ptr<Value[]> values_;
  std::vector<std::string_view> views_;
  std::vector<std::string> texts_;
};

class FileReader final : public Reader {
 public:
  explicit FileReader(Source source) : pool_(arrow::system_memory_pool(), source.memory_limit) {
    parquet::ReaderProperties properties(&pool_);
    // Otherwise a column's whole chunk is read at once, which may be most of the file.
    properties.enable_buffered_stream();
    properties.set_page_checksum_verification(true);
    // The footer's lists and strings are allocated at the length that they claim, outside the pool.
    const auto within_file = [&](int32_t limit) {
      return static_cast<int32_t>(std::min(source.size, static_cast<uint64_t>(limit)));
    };
    properties.set_thrift_container_size_limit(
        within_file(properties.thrift_container_size_limit()));
    properties.set_thrift_string_size_limit(within_file(properties.thrift_string_size_limit()));
    file_ = parquet::ParquetFileReader::Open(std::make_shared<SourceFile>(std::move(source), pool_),
                                             properties);
    footer_ = file_->metadata();
    parquet::arrow::SchemaManifest manifest;
    PARQUET_THROW_NOT_OK(parquet::arrow::SchemaManifest::Make(
        footer_->schema(), footer_->key_value_metadata(),
        parquet::default_arrow_reader_properties(), &manifest));
    for (const auto& field : manifest.schema_fields) {
      fields_.push_back(Describe(field, *footer_->schema()));
    }
    if (rows() < 0) throw parquet::ParquetException("its footer counts fewer than no rows");
    MeasureLeaves();
  }

  int64_t rows() const override { return footer_->num_rows(); }
  const std::vector<Field>& fields() const override { return fields_; }

  std::string Metadata(const std::string& key) const override {
    const auto& metadata = footer_->key_value_metadata();
    return metadata ? metadata->Get(key).ValueOr("") : "";
  }

  double DecodedBytes(const Leaf& leaf) const override {
    return decoded_bytes_[static_cast<size_t>(leaf.index)];
  }

  std::unique_ptr<LeafReader> Open(const Leaf& leaf, size_t run_size) override {
    const auto open = [&]<typename Physical>(Physical) -> std::unique_ptr<LeafReader> {
      return std::make_unique<TypedLeafReader<Physical>>(*file_, leaf, run_size);
    };
    switch (PhysicalType(leaf.index)) {
      case parquet::Type::BOOLEAN:
        return open(parquet::BooleanType());
      case parquet::Type::INT32:
        return open(parquet::Int32Type());
      case parquet::Type::INT64:
        return open(parquet::Int64Type());
      case parquet::Type::FLOAT:
        return open(parquet::FloatType());
      case parquet::Type::DOUBLE:
        return open(parquet::DoubleType());
      case parquet::Type::BYTE_ARRAY:
        return open(parquet::ByteArrayType());
      default:
        return open(parquet::FLBAType());
    }
  }

 private:
  parquet::Type::type PhysicalType(int leaf) const {
    return footer_->schema()->Column(leaf)->physical_type();
  }

  void MeasureLeaves() {
    decoded_bytes_.resize(static_cast<size_t>(footer_->num_columns()));
    for (int group = 0; group < footer_->num_row_groups(); ++group) {
      const auto chunks = footer_->RowGroup(group);
      for (int leaf = 0; leaf < footer_->num_columns(); ++leaf) {
        const auto chunk = chunks->ColumnChunk(leaf);
        const double width = std::min(parquet::GetTypeByteSize(PhysicalType(leaf)), 8);
        decoded_bytes_[static_cast<size_t>(leaf)] +=
            std::max({0.0, static_cast<double>(chunk->total_uncompressed_size()),
                      width * static_cast<double>(chunk->num_values())});
      }
    }
  }

  arrow::CappedMemoryPool pool_;
  std::unique_ptr<parquet::ParquetFileReader> file_;
  std::shared_ptr<parquet::FileMetaData> footer_;
  std::vector<Field> fields_;
  std::vector<double> decoded_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(Source source) {
  return Catching("read", [&]() -> absl::StatusOr<std::unique_ptr<Reader>> {
    return std::make_unique<FileReader>(std::move(source));
  });
}

}  // namespace tensorops::pq
