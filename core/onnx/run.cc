#include "core/onnx/run.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"

namespace tensorops::onnx {
namespace {

// A row multiplies each weight once, and does a little with each byte of its own and of the
// shared inputs.
constexpr double kNanosecondsPerModelByte = 0.0025;
constexpr double kNanosecondsPerInputByte = 0.25;
// A smaller piece saves less than waking a thread costs, or cannot fill a matrix kernel's tiles.
constexpr double kLeastPieceNanoseconds = 70e3;
constexpr size_t kLeastPieceRows = 16;
// Keeps a piece's intermediate results in the processor's cache.
constexpr size_t kMostPieceRows = 256;

struct MadeUpInputs {
  int64_t rows;
  int value;
};
// Zeros are valid indices, and ones are valid divisors and lengths.
constexpr std::array<MadeUpInputs, kWarmUpRuns> kMadeUpInputs = {{{1, 0}, {1, 1}, {9, 1}}};

// Zero unless all but the shared ones have the same first axis.
size_t CommonRows(std::span<const Tensor> tensors, const Signature& signature = {}) {
  std::optional<int64_t> rows;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (signature.IsShared(i)) continue;
    if (tensors[i].rank() == 0 || rows.value_or(tensors[i].shape()[0]) != tensors[i].shape()[0]) {
      return 0;
    }
    rows = tensors[i].shape()[0];
  }
  return static_cast<size_t>(rows.value_or(0));
}

absl::Status CheckRowCount(std::span<const Tensor> outputs, size_t rows) {
  if (CommonRows(outputs) == rows) return absl::OkStatus();
  return InvalidArgument(
      "independent_rows is set, but an output lacks one row for each row of the inputs");
}

absl::StatusOr<Tensor> JoinRows(std::vector<Tensor> pieces, size_t rows, Budget& budget) {
  Shape shape = pieces[0].shape();
  shape[0] = static_cast<int64_t>(rows);
  ASSIGN_OR_RETURN(TensorBuilder joined,
                   TensorBuilder::Create("output", pieces[0].dtype(), shape, budget));
  char* next = joined.data();
  for (const Tensor& piece : pieces) {
    if (!std::equal(shape.begin() + 1, shape.end(), piece.shape().begin() + 1,
                    piece.shape().end())) {
      return InvalidArgument("independent_rows is set, but parts of the batch gave {} and {}",
                             TypeText(pieces[0]), TypeText(piece));
    }
    next = std::ranges::copy(piece.bytes(), next).out;
  }
  if (pieces[0].dtype() != DType::kString) return std::move(joined).Finish();
  return std::move(joined).Finish(std::make_shared<std::vector<Tensor>>(std::move(pieces)));
}

// Several threads may each run a piece at once, so the context's budget must be a shared one.
class SplitRun {
 public:
  SplitRun(OpContext& context, const Model& model, const Signature& signature, size_t pieces)
      : context_(context),
        model_(model),
        signature_(signature),
        statuses_(pieces),
        outputs_(signature.outputs.size(), std::vector<Tensor>(pieces)) {}

  void RunPiece(size_t piece, std::span<const Tensor> inputs, size_t first, size_t rows) {
    if (!failed_) statuses_[piece] = TryPiece(piece, inputs, first, rows);
    if (!statuses_[piece].ok()) failed_ = true;
  }

  absl::StatusOr<std::vector<Tensor>> Join(size_t rows) {
    for (const absl::Status& status : statuses_) RETURN_IF_ERROR(status);
    std::vector<Tensor> joined;
    for (std::vector<Tensor>& pieces : outputs_) {
      ASSIGN_OR_RETURN(joined.emplace_back(), JoinRows(std::move(pieces), rows, context_.budget()));
    }
    return joined;
  }

 private:
  absl::Status TryPiece(size_t piece, std::span<const Tensor> inputs, size_t first, size_t rows) {
    std::vector<Tensor> views;
    views.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      views.push_back(signature_.IsShared(views.size()) ? input : input.Rows(first, rows));
    }
    ASSIGN_OR_RETURN(std::vector<Tensor> outputs, model_.Run(context_, memory_, signature_, views));
    RETURN_IF_ERROR(CheckRowCount(outputs, rows));
    for (size_t i = 0; i < outputs.size(); ++i) outputs_[i][piece] = std::move(outputs[i]);
    return absl::OkStatus();
  }

  OpContext& context_;
  const Model& model_;
  const Signature& signature_;
  RunMemory memory_{context_.budget()};
  std::atomic<bool> failed_ = false;
  std::vector<absl::Status> statuses_;
  // By output, and then by piece.
  std::vector<std::vector<Tensor>> outputs_;
};

absl::StatusOr<Tensor> MakeUp(const Port& port, MadeUpInputs kind, Budget& budget) {
  if (!port.dtype) return InvalidArgument("input {} is not a tensor", Quoted(port.name));
  Shape shape = port.shape.value_or(Shape{-1});
  std::ranges::replace(shape, -1, kind.rows);
  ASSIGN_OR_RETURN(TensorBuilder tensor,
                   TensorBuilder::Create("input", *port.dtype, shape, budget));
  VisitDType(*port.dtype, [&]<typename T>(T) {
    if constexpr (std::is_same_v<T, std::string_view>) {
      std::ranges::fill(tensor.values<T>(), kind.value == 0 ? "0" : "1");
    } else if constexpr (kIsFloat<T>) {
      std::ranges::fill(tensor.values<T>(), Narrow<T>(kind.value));
    } else {
      std::ranges::fill(tensor.values<T>(), static_cast<T>(kind.value));
    }
  });
  return std::move(tensor).Finish();
}

// Many operators fail without rows, so one made-up row shows the shapes of the empty outputs.
absl::StatusOr<std::vector<Tensor>> RunWithoutRows(OpContext& context, const Model& model,
                                                   const Signature& signature,
                                                   std::span<const Tensor> inputs) {
  std::vector<Tensor> one_row(inputs.begin(), inputs.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (signature.IsShared(i)) continue;
    Shape shape = inputs[i].shape();
    if (shape.empty() || std::exchange(shape[0], 1) != 0) return InvalidArgument("it has rows");
    ASSIGN_OR_RETURN(one_row[i],
                     MakeUp({"", inputs[i].dtype(), shape}, kMadeUpInputs[0], context.budget()));
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs, RunModel(context, model, signature, one_row));
  RETURN_IF_ERROR(CheckRowCount(outputs, 1));
  for (Tensor& output : outputs) output = output.Rows(0, 0);
  return outputs;
}

}  // namespace

size_t CountPieces(const Model& model, const Signature& signature, std::span<const Tensor> inputs,
                   size_t threads) {
  const size_t rows = CommonRows(inputs, signature);
  double nanoseconds = kNanosecondsPerModelByte * static_cast<double>(model.file_bytes()) *
                       static_cast<double>(rows);
  for (size_t i = 0; i < inputs.size(); ++i) {
    // Rows without elements cost a caller nothing, so there could be any number of pieces.
    if (inputs[i].size() == 0) return 1;
    nanoseconds += kNanosecondsPerInputByte * static_cast<double>(inputs[i].bytes().size()) *
                   static_cast<double>(signature.IsShared(i) ? rows : 1);
  }
  const size_t wanted = RoundUp(DivideRoundingUp(rows, kMostPieceRows), threads);
  const auto worthwhile = static_cast<size_t>(nanoseconds / kLeastPieceNanoseconds);
  return std::max<size_t>(1, std::min({wanted, worthwhile, rows / kLeastPieceRows}));
}

absl::StatusOr<std::vector<Tensor>> RunModel(OpContext& context, const Model& model,
                                             const Signature& signature,
                                             std::span<const Tensor> inputs) {
  RunMemory memory(context.budget());
  return model.Run(context, memory, signature, inputs);
}

absl::StatusOr<std::vector<Tensor>> RunModelInPieces(OpContext& context, const Model& model,
                                                     const Signature& signature,
                                                     std::span<const Tensor> inputs,
                                                     size_t pieces) {
  const size_t rows = CommonRows(inputs, signature);
  if (pieces == 1) {
    absl::StatusOr<std::vector<Tensor>> outputs = RunModel(context, model, signature, inputs);
    if (outputs.ok() && rows != 0) RETURN_IF_ERROR(CheckRowCount(*outputs, rows));
    if (outputs.ok() || rows != 0) return outputs;
    auto empty = RunWithoutRows(context, model, signature, inputs);
    return empty.ok() ? empty : outputs;
  }
  Mutex budget_mutex;
  OpContext shared = context;
  shared.budget() = context.budget().Share(budget_mutex);
  const size_t grain = DivideRoundingUp(rows, pieces);
  SplitRun run(shared, model, signature, DivideRoundingUp(rows, grain));
  RETURN_IF_ERROR(context.ForRanges(rows, grain, [&](size_t first, size_t end) {
    run.RunPiece(first / grain, inputs, first, end - first);
  }));
  return run.Join(rows);
}

absl::Status WarmUp(OpContext& context, const Model& model, size_t run) {
  Signature signature;
  std::vector<Tensor> inputs;
  for (const Port& port : model.inputs()) {
    signature.inputs.push_back(port.name.c_str());
    ASSIGN_OR_RETURN(inputs.emplace_back(), MakeUp(port, kMadeUpInputs.at(run), context.budget()));
  }
  for (const Port& port : model.outputs()) {
    if (port.dtype) signature.outputs.push_back(port.name.c_str());
  }
  return RunModel(context, model, signature, inputs).status();
}

}  // namespace tensorops::onnx
