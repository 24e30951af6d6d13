#include "client/cli/io/tensor_files.h"

#include <algorithm>
#include <utility>

#include "client/cli/io/csv_files.h"
#include "client/cli/io/display.h"
#include "client/cli/io/json.h"
#include "client/cli/io/json_files.h"
#include "client/cli/io/npy.h"
#include "client/cli/io/proto_files.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"

namespace tensorops::cli {
namespace {

// For the formats that have to be read whole.
class OneBatchReader final : public TensorReader {
 public:
  explicit OneBatchReader(Tensor tensor) : tensor_(std::move(tensor)) {}
  absl::StatusOr<std::optional<Tensor>> Next() override { return std::exchange(tensor_, {}); }

 private:
  std::optional<Tensor> tensor_;
};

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

absl::StatusOr<std::unique_ptr<TensorReader>> MakeFormatReader(Input& input, ReadOptions options,
                                                               const Selection& selection) {
  ASSIGN_OR_RETURN(options.format, ChooseInputFormat(input, options));
  if (options.format == Format::kCsv || options.format == Format::kTsv) {
    return MakeCsvReader(input, options, selection);
  }
  if (!selection.columns.empty()) return InvalidArgument("only a table has columns to choose");
  if (options.format == Format::kNpy) return MakeNpyReader(input);
  Tensor whole;
  if (options.format == Format::kJson) {
    ASSIGN_OR_RETURN(const Literal literal, ParseJson(input));
    ASSIGN_OR_RETURN(whole, ToTensor(literal, selection.type));
  } else {
    ASSIGN_OR_RETURN(whole, ReadProtoTensor(input, selection.type));
  }
  return {std::make_unique<OneBatchReader>(std::move(whole))};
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

}  // namespace

absl::StatusOr<std::unique_ptr<TensorReader>> MakeTensorReader(Input& input, ReadOptions options,
                                                               const Selection& selection) {
  auto reader = MakeFormatReader(input, options, selection);
  if (!reader.ok()) return WithContext(input.name(), reader.status());
  return {std::make_unique<NamedReader>(input.name(), *std::move(reader), selection.type.dtype)};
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

absl::StatusOr<std::unique_ptr<TensorWriter>> MakeTensorWriter(Output& output, Format format,
                                                               const TensorSpec& spec) {
  switch (format) {
    case Format::kCsv:
      return MakeCsvWriter(output, ',', spec);
    case Format::kTsv:
      return MakeCsvWriter(output, '\t', spec);
    case Format::kJson:
      return MakeJsonWriter(output, spec);
    case Format::kNpy:
      return MakeNpyWriter(output, spec);
    case Format::kProto:
      return MakeProtoWriter(output, spec);
    case Format::kTable:
      break;
  }
  return MakeDisplayWriter(output, spec);
}

absl::Status WriteTensor(Output& output, Format format, const Tensor& tensor) {
  ASSIGN_OR_RETURN(const auto writer,
                   MakeTensorWriter(output, format, {tensor.dtype(), tensor.shape()}));
  RETURN_IF_ERROR(writer->Write(tensor));
  return writer->Finish();
}

}  // namespace tensorops::cli
