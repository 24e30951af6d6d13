#include "client/cli/io/map_files.h"

#include <algorithm>
#include <utility>

#include "client/cli/io/csv_files.h"
#include "client/cli/io/display.h"
#include "client/cli/io/json_files.h"
#include "client/cli/io/proto_files.h"
#include "client/cli/io/tensor_files.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

absl::Status NpyNeedsPair() {
  return InvalidArgument("a .npy file holds one tensor, so a map takes two: --keys and --values");
}

absl::Status UntypedNeedsProto() {
  return InvalidArgument("an untyped map can only be saved whole, as one .pb file");
}

absl::Status ReadMapFormat(Input& input, ReadOptions options, const MapSelection& selection,
                           MapSink& sink) {
  ASSIGN_OR_RETURN(options.format, ChooseInputFormat(input, options));
  if (options.format == Format::kNpy) return NpyNeedsPair();
  if (options.format == Format::kProto) return ReadProtoMap(input, selection, sink);
  if (options.format == Format::kJson) return ReadJsonMap(input, selection, sink);
  return ReadCsvMap(input, options, selection, sink);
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

absl::Status ReadMap(Input& input, ReadOptions options, const MapSelection& selection,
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

absl::StatusOr<std::unique_ptr<MapWriter>> MakeMapWriter(Output& output, Format format,
                                                         const MapInfo& info) {
  if (format == Format::kTable) return MakeDisplayMapWriter(output, info);
  if (format == Format::kProto) return MakeProtoMapWriter(output, info);
  if (!info.spec) return UntypedNeedsProto();
  if (format == Format::kNpy) return NpyNeedsPair();
  if (format == Format::kJson) return MakeJsonMapWriter(output, *info.spec);
  return MakeCsvMapWriter(output, format == Format::kTsv ? '\t' : ',', *info.spec);
}

absl::StatusOr<std::unique_ptr<MapWriter>> MakeMapPairWriter(Output& keys, Format keys_format,
                                                             Output& values, Format values_format,
                                                             const MapInfo& info) {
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
