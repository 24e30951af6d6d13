#include "client/formats/files.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/tensor/builder.h"

namespace tensorops::cli {
namespace {

const Format* FindFormat(std::string_view name) {
  const auto* const found = std::find_if(kFormats.begin(), kFormats.end(),
                                         [&](const Format* each) { return each->name == name; });
  return found == kFormats.end() ? nullptr : *found;
}

// Adds what is the same for every format: the dtype that was asked for, and the name in failures.
class NamedReader final : public TensorReader {
 public:
  NamedReader(std::string name, std::unique_ptr<TensorReader> reader, std::optional<DType> dtype)
      : name_(std::move(name)), reader_(std::move(reader)), dtype_(dtype) {}

  absl::StatusOr<std::optional<Tensor>> Next() override {
    absl::StatusOr<std::optional<Tensor>> batch = NextConverted();
    if (!batch.ok()) return WithContext(name_, batch.status());
    return batch;
  }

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
  const std::unique_ptr<TensorReader> reader_;
  const std::optional<DType> dtype_;
  size_t elements_read_ = 0;
};

Made<TensorReader> MakeFormatReader(Input& input, const ReadOptions& options,
                                    const Selection& selection) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, options));
  if (!format->read_tensor) return InvalidArgument("a .{} file holds no tensor", format->name);
  if (!format->has_columns && !selection.columns.empty()) {
    return InvalidArgument("only a table has columns to choose");
  }
  return format->read_tensor(input, options, selection);
}

Made<TensorReader> MakeTensorReader(Input& input, const ReadOptions& options,
                                    const Selection& selection) {
  auto reader = MakeFormatReader(input, options, selection);
  if (!reader.ok()) return WithContext(input.name(), reader.status());
  return {std::make_unique<NamedReader>(input.name(), *std::move(reader), selection.type.dtype)};
}

Made<TensorWriter> MakeTensorWriter(Output& output, const Format& format, const TensorSpec& spec) {
  if (!format.write_tensor) return InvalidArgument("a .{} file holds no tensor", format.name);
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

absl::Status ReadMapFormat(Input& input, const ReadOptions& options, const MapSelection& selection,
                           MapSink& sink) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, options));
  return format->read_map ? format->read_map(input, options, selection, sink) : NeedsPair(*format);
}

// Hands out a tensor's rows in other batches than its reader's.
class RowCursor {
 public:
  RowCursor(Input& input, std::unique_ptr<TensorReader> reader)
      : name_(input.name()), reader_(std::move(reader)) {}

  // How many rows can be taken now. Zero at the end.
  absl::StatusOr<size_t> Fill() {
    while (taken_ == CountRows(batch_)) {
      ASSIGN_OR_RETURN(std::optional<Tensor> next, reader_->Next());
      if (!next) break;
      if (next->rank() == 0) return InvalidArgument("{} is a scalar, but needs rows", name_);
      batch_ = *std::move(next);
      taken_ = 0;
    }
    return CountRows(batch_) - taken_;
  }

  Tensor Take(size_t rows) { return batch_.Rows(std::exchange(taken_, taken_ + rows), rows); }

 private:
  std::string name_;
  std::unique_ptr<TensorReader> reader_;
  Tensor batch_;
  size_t taken_ = 0;
};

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

std::string FormatNames(bool (*is_listed)(const Format&), std::string_view prefix,
                        std::string_view last_joint) {
  std::vector<std::string> names;
  for (const Format* const format : kFormats) {
    if (!is_listed || is_listed(*format))
      names.push_back(fmt::format("{}{}", prefix, format->name));
  }
  return fmt::format("{}{}{}", fmt::join(names.begin(), names.end() - 1, ", "), last_joint,
                     names.back());
}

absl::StatusOr<const Format*> ParseFormat(std::string_view name) {
  if (const Format* const format = FindFormat(name)) return format;
  return InvalidArgument("the format is {}, but needs to be {}", Quoted(name), FormatNames());
}

const Format* FormatOfExtension(std::string_view path) {
  const size_t dot = path.rfind('.');
  if (dot == path.npos) return nullptr;
  const Format* const format = FindFormat(absl::AsciiStrToLower(std::string(path.substr(dot + 1))));
  return format != nullptr && HasExtension(*format) ? format : nullptr;
}

absl::StatusOr<const Format*> ChooseInputFormat(Input& input, const ReadOptions& options) {
  if (options.format) return options.format;
  if (const Format* const format = FormatOfExtension(input.name())) return format;
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(256));
  for (const Format* const format : kFormats) {
    if (format->recognises && format->recognises(start)) return format;
  }
  return &kCsv;
}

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

absl::Status ReadMapPair(Input& keys, Input& values, const ReadOptions& options,
                         const MapSelection& selection, MapSink& sink) {
  ASSIGN_OR_RETURN(auto key_reader, MakeTensorReader(keys, options, selection.keys));
  ASSIGN_OR_RETURN(auto value_reader, MakeTensorReader(values, options, selection.values));
  RowCursor key_rows(keys, std::move(key_reader));
  RowCursor value_rows(values, std::move(value_reader));
  BatchFeeder feeder(selection, sink);
  for (size_t total = 0;;) {
    ASSIGN_OR_RETURN(const size_t keys_ready, key_rows.Fill());
    ASSIGN_OR_RETURN(const size_t values_ready, value_rows.Fill());
    const size_t rows = std::min(keys_ready, values_ready);
    if (rows == 0 && keys_ready != values_ready) {
      return InvalidArgument("{} ends after {} rows, but {} has more",
                             (keys_ready == 0 ? keys : values).name(), total,
                             (keys_ready == 0 ? values : keys).name());
    }
    RETURN_IF_ERROR(feeder.Feed(key_rows.Take(rows), value_rows.Take(rows)));
    if (rows == 0) return absl::OkStatus();
    total += rows;
  }
}

Made<MapWriter> MakeMapWriter(Output& output, const Format& format, const MapInfo& info) {
  if (!info.spec && !format.holds_untyped_maps) return UntypedNeedsProto();
  if (!format.write_map) return NeedsPair(format);
  return format.write_map(output, info);
}

Made<MapWriter> MakeMapPairWriter(Output& keys, const Format& keys_format, Output& values,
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
