#include "client/formats/files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "client/formats/arrays.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"

namespace tensorops::cli {
namespace {

// Wraps a reader to convert its dtype, and to prefix its errors with the file's or array's name.
class NamedReader final : public TensorReader {
 public:
  NamedReader(std::string name, std::string origin, std::unique_ptr<TensorReader> reader,
              std::optional<DType> dtype)
      : name_(std::move(name)),
        origin_(std::move(origin)),
        reader_(std::move(reader)),
        dtype_(dtype) {}

  absl::StatusOr<std::optional<Tensor>> Next() override {
    absl::StatusOr<std::optional<Tensor>> batch = NextConverted();
    if (!batch.ok() && !name_.empty()) return WithContext(name_, batch.status());
    return batch;
  }

  std::string origin() const override { return origin_; }
  HeaderLikelihood header_likelihood() const override { return reader_->header_likelihood(); }

 private:
  absl::StatusOr<std::optional<Tensor>> NextConverted() {
    ASSIGN_OR_RETURN(std::optional<Tensor> batch, reader_->Next());
    if (batch && dtype_) {
      ASSIGN_OR_RETURN(batch, Convert(*batch, *dtype_, elements_read_));
      elements_read_ += batch->size();
    }
    return batch;
  }

  const std::string name_;
  const std::string origin_;
  const std::unique_ptr<TensorReader> reader_;
  const std::optional<DType> dtype_;
  size_t elements_read_ = 0;
};

absl::Status CheckColumns(const Format& format, const Selection& selection) {
  if (format.has_columns || selection.columns.empty()) return absl::OkStatus();
  return InvalidArgument("it is read as {}, but only a table has columns to choose", format.name);
}

StatusOrPtr<TensorReader> OpenArray(Archive& archive, size_t member, const Selection& selection) {
  const std::string name = "the array " + Quoted(archive.members()[member].name);
  auto reader = archive.Open(member);
  if (!reader.ok()) return WithContext(name, reader.status());
  return {std::make_unique<NamedReader>(name, name, *std::move(reader), selection.type.dtype)};
}

StatusOrPtr<TensorReader> MakeFormatReader(Input& input, const ReadOptions& options,
                                           const Selection& selection, Purpose purpose) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, options, purpose));
  RETURN_IF_ERROR(CheckColumns(*format, selection));
  if (format->read_tensor) return format->read_tensor(input, options, selection);
  if (!format->open_archive) {
    return InvalidArgument("a {} file holds a whole map; give it to `map load` as FILE",
                           format->name);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Archive> archive, format->open_archive(input));
  ASSIGN_OR_RETURN(const size_t member, ChooseArray(*archive, selection));
  return OpenArray(*archive, member, selection);
}

StatusOrPtr<TensorReader> MakeTensorReader(Input& input, const ReadOptions& options,
                                           const Selection& selection,
                                           Purpose purpose = Purpose::kTensor) {
  auto reader = MakeFormatReader(input, options, selection, purpose);
  if (!reader.ok()) return WithContext(input.name(), reader.status());
  std::string origin = fmt::format("{} of {}", (*reader)->origin(), input.name());
  return {std::make_unique<NamedReader>(input.name(), std::move(origin), *std::move(reader),
                                        selection.type.dtype)};
}

StatusOrPtr<TensorWriter> MakeTensorWriter(Output& output, const Format& format,
                                           const TensorSpec& spec) {
  if (!IsWritable(format)) return InvalidArgument("{} files can only be read", format.name);
  return format.write_tensor(output, spec);
}

Tensor JoinRows(std::vector<Tensor> batches) {
  if (batches.size() == 1) return batches.front();
  size_t rows = 0;
  size_t size = 0;
  for (const Tensor& batch : batches) {
    rows += CountRows(batch);
    size += batch.size();
  }
  const TensorSpec row = RowSpec(batches.front());
  TensorBuilder builder(row.dtype, BatchShape(rows, row), size);
  char* next = builder.data();
  for (const Tensor& batch : batches) {
    next = std::copy(batch.bytes().begin(), batch.bytes().end(), next);
  }
  if (row.dtype != DType::kString) return std::move(builder).Finish();
  return std::move(builder).Finish(std::make_shared<std::vector<Tensor>>(std::move(batches)));
}

absl::Status NeedsPair(const Format& format) {
  return InvalidArgument("a .{} file holds one tensor, so a map takes two: --keys and --values",
                         format.name);
}

absl::Status UntypedNeedsProto() {
  return InvalidArgument("an untyped map can only be saved whole, as one .pb file");
}

// Cuts a reader's keys or values into batches of any size. Without a reader, it gives row numbers.
class RowCursor {
 public:
  RowCursor(std::string name, std::unique_ptr<TensorReader> reader, const TypeChoice& type)
      : name_(std::move(name)), reader_(std::move(reader)), type_(type) {}

  bool counts() const { return reader_ == nullptr; }
  const std::string& name() const { return name_; }
  std::string origin() const { return counts() ? "the row numbers" : reader_->origin(); }
  // Row numbers say nothing about whether the other file has a header.
  HeaderLikelihood header_likelihood() const {
    return counts() ? HeaderLikelihood::kPossible : reader_->header_likelihood();
  }

  // How many rows can be taken now. Zero at the end.
  absl::StatusOr<size_t> Fill() {
    if (counts()) return SIZE_MAX;
    while (taken_ == CountRows(batch_)) {
      ASSIGN_OR_RETURN(std::optional<Tensor> next, reader_->Next());
      if (!next) break;
      if (next->rank() == 0) return InvalidArgument("{} is a scalar, but needs rows", name_);
      // Empty rows take no bytes, so a tiny file could claim any number of them.
      if (next->size() == 0 && CountRows(*next) != 0) {
        return InvalidArgument("{} has rows without elements", name_);
      }
      batch_ = *std::move(next);
      taken_ = 0;
    }
    return CountRows(batch_) - taken_;
  }

  absl::StatusOr<Tensor> Take(size_t rows) {
    const size_t first = std::exchange(taken_, taken_ + rows);
    if (!counts()) return batch_.Rows(first, rows);
    std::vector<int64_t> numbers(rows);
    std::iota(numbers.begin(), numbers.end(), static_cast<int64_t>(first));
    const DType expected = type_.expected_dtype.value_or(DType::kInt64);
    return Convert(Tensor::Vector<int64_t>(numbers),
                   type_.dtype.value_or(IsInteger(expected) ? expected : DType::kInt64), first);
  }

 private:
  std::string name_;
  std::unique_ptr<TensorReader> reader_;
  const TypeChoice& type_;
  Tensor batch_;
  size_t taken_ = 0;
};

absl::Status JoinSides(const std::string& layout, RowCursor keys, RowCursor values,
                       const MapSelection& selection, MapSink& sink) {
  const auto [least_likely, most_likely] =
      std::minmax({keys.header_likelihood(), values.header_likelihood()});
  if (least_likely != HeaderLikelihood::kNone && most_likely == HeaderLikelihood::kLikely) {
    return InvalidArgument(
        "{} starts with 0, which could be a header from pandas or a row; give --header or "
        "--no-header",
        (values.header_likelihood() == most_likely ? values : keys).name());
  }
  BatchFeeder feeder(selection, sink);
  for (size_t total = 0;;) {
    ASSIGN_OR_RETURN(const size_t keys_ready, keys.Fill());
    ASSIGN_OR_RETURN(const size_t values_ready, values.Fill());
    if (total == 0) sink.TakeSummary({layout, keys.origin(), values.origin()});
    const size_t rows = std::min(keys_ready, values_ready);
    if (rows == 0 && keys_ready != values_ready && !keys.counts() && !values.counts()) {
      return InvalidArgument("{} ends after {} rows, but {} has more",
                             (keys_ready == 0 ? keys : values).name(), total,
                             (keys_ready == 0 ? values : keys).name());
    }
    ASSIGN_OR_RETURN(const Tensor key_rows, keys.Take(rows));
    ASSIGN_OR_RETURN(const Tensor value_rows, values.Take(rows));
    RETURN_IF_ERROR(feeder.Feed(key_rows, value_rows));
    if (rows == 0) return absl::OkStatus();
    total += rows;
  }
}

absl::Status ReadMapFormat(Input& input, const ReadOptions& options, const MapSelection& selection,
                           MapSink& sink) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, options, Purpose::kMap));
  // One command line should load any export, and the .pb and .json ones have no columns.
  if (format != &kProto && format != &kJson) {
    RETURN_IF_ERROR(CheckColumns(*format, selection.keys));
    RETURN_IF_ERROR(CheckColumns(*format, selection.values));
  }
  if (format->read_map) return format->read_map(input, options, selection, sink);

  std::unique_ptr<TensorReader> keys;
  std::unique_ptr<TensorReader> values;
  if (format->open_archive) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Archive> archive, format->open_archive(input));
    ASSIGN_OR_RETURN(const MapArrays arrays, ChooseMapArrays(*archive, selection));
    ASSIGN_OR_RETURN(values, OpenArray(*archive, arrays.values, selection.values));
    if (arrays.keys) {
      ASSIGN_OR_RETURN(keys, OpenArray(*archive, *arrays.keys, selection.keys));
    }
  } else if (format == &kVocabulary) {
    ASSIGN_OR_RETURN(keys, format->read_tensor(input, options, selection.keys));
  } else {
    ASSIGN_OR_RETURN(values, format->read_tensor(input, options, selection.values));
    values = std::make_unique<NamedReader>("", "the array", std::move(values),
                                           selection.values.type.dtype);
  }
  const auto cursor = [](std::unique_ptr<TensorReader> reader, const TypeChoice& type) {
    const std::string name = reader ? reader->origin() : "";
    return RowCursor(name, std::move(reader), type);
  };
  return JoinSides(std::string(format->name), cursor(std::move(keys), selection.keys.type),
                   cursor(std::move(values), selection.values.type), selection, sink);
}

class PairWriter final : public MapWriter {
 public:
  PairWriter(std::unique_ptr<TensorWriter> keys, std::unique_ptr<TensorWriter> values)
      : keys_(std::move(keys)), values_(std::move(values)) {}

  absl::Status Write(const MapEntries& entries) override {
    RETURN_IF_ERROR(keys_->Write(entries.keys));
    return values_->Write(entries.values);
  }

  absl::Status Finish() override {
    RETURN_IF_ERROR(keys_->Finish());
    return values_->Finish();
  }

 private:
  const std::unique_ptr<TensorWriter> keys_;
  const std::unique_ptr<TensorWriter> values_;
};

}  // namespace

absl::StatusOr<Tensor> ReadTensor(Input& input, const ReadOptions& options,
                                  const Selection& selection) {
  ASSIGN_OR_RETURN(const auto reader, MakeTensorReader(input, options, selection));
  std::vector<Tensor> batches;
  while (true) {
    ASSIGN_OR_RETURN(std::optional<Tensor> batch, reader->Next());
    if (!batch) return JoinRows(std::move(batches));
    batches.push_back(*std::move(batch));
  }
}

absl::Status WriteTensor(Output& output, const Format& format, const Tensor& tensor) {
  ASSIGN_OR_RETURN(const auto writer,
                   MakeTensorWriter(output, format, {tensor.dtype(), tensor.shape()}));
  RETURN_IF_ERROR(writer->Write(tensor));
  return writer->Finish();
}

absl::Status ReadMap(Input& input, const ReadOptions& options, const MapSelection& selection,
                     MapSink& sink) {
  return WithContext(input.name(), ReadMapFormat(input, options, selection, sink));
}

absl::Status ReadMapPair(Input* keys, Input* values, const ReadOptions& options,
                         const MapSelection& selection, MapSink& sink) {
  if (keys == nullptr && selection.keys.columns.empty() &&
      ChooseInputFormat(*values, options, Purpose::kMap).value_or(nullptr) == &kParquet) {
    MapSelection numbered = selection;
    numbered.keys.columns = {"0"};
    return ReadMap(*values, options, numbered, sink);
  }
  const auto open = [](Input* input, const ReadOptions& how, const Selection& side,
                       Purpose purpose) -> absl::StatusOr<RowCursor> {
    if (input == nullptr) {
      if (side.columns.empty()) return RowCursor("", nullptr, side.type);
      return InvalidArgument("{} has no file to choose from", side.columns_option);
    }
    ASSIGN_OR_RETURN(auto reader, MakeTensorReader(*input, how, side, purpose));
    return RowCursor(input->name(), std::move(reader), side.type);
  };
  ReadOptions value_options = options;
  if (keys != nullptr && options.format == &kVocabulary) value_options.format = nullptr;
  ASSIGN_OR_RETURN(RowCursor key_rows, open(keys, options, selection.keys, Purpose::kMapKeys));
  ASSIGN_OR_RETURN(RowCursor value_rows,
                   open(values, value_options, selection.values, Purpose::kTensor));
  return JoinSides("", std::move(key_rows), std::move(value_rows), selection, sink);
}

StatusOrPtr<MapWriter> MakeMapWriter(Output& output, const Format& format, const MapInfo& info) {
  if (!info.spec && !format.holds_untyped_maps) return UntypedNeedsProto();
  if (!format.write_map) return NeedsPair(format);
  return format.write_map(output, info);
}

StatusOrPtr<MapWriter> MakeMapPairWriter(Output& keys, const Format& keys_format, Output& values,
                                         const Format& values_format, const MapInfo& info) {
  if (!info.spec) return UntypedNeedsProto();
  const auto stacked = [&](const TensorSpec& row) {
    return TensorSpec{row.dtype, BatchShape(static_cast<size_t>(info.size), row)};
  };
  ASSIGN_OR_RETURN(auto key_writer, MakeTensorWriter(keys, keys_format, stacked(info.spec->key)));
  ASSIGN_OR_RETURN(auto value_writer,
                   MakeTensorWriter(values, values_format, stacked(info.spec->value)));
  return {std::make_unique<PairWriter>(std::move(key_writer), std::move(value_writer))};
}

}  // namespace tensorops::cli
