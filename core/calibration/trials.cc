#include "core/calibration/trials.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "core/base/status.h"
#include "core/cpu/random.h"
#include "core/ops/bucketize.h"
#include "core/ops/shuffle.h"
#include "core/tensor/builder.h"

namespace tensorops::offload {
namespace {

using Kind = Workload::Kind;
using Random = std::mt19937_64;

constexpr size_t kTypicalColumns = 16;

template <typename T>
TensorBuilder Matrix(size_t rows, size_t columns) {
  return {
      DTypeOf<T>(), {static_cast<int64_t>(rows), static_cast<int64_t>(columns)}, rows * columns};
}

std::string SearchName(DType dtype, size_t columns, size_t boundaries) {
  return fmt::format("Bucketize of {} by {}{} boundaries", DTypeName(dtype),
                     columns == 1 ? "" : fmt::format("{} columns of ", columns), boundaries);
}

// From the CPU's cipher, which is several times as fast as the standard generators.
std::vector<uint32_t> RandomWords(size_t count) {
  std::vector<uint32_t> words(count);
  cpu::RandomWords({}, 0, words);
  return words;
}

template <typename T>
Trial TypicalSearch(const Workload& work, size_t columns) {
  std::vector<float> boundaries(work.weight);
  for (size_t i = 0; i < work.weight; ++i) {
    boundaries[i] = static_cast<float>(i + 1) / static_cast<float>(work.weight + 1);
  }
  TensorBuilder input =
      Matrix<T>(std::max<size_t>(1, work.input_bytes / sizeof(T) / columns), columns);
  std::ranges::transform(RandomWords(input.size()), input.values<T>().begin(),
                         [](uint32_t word) { return static_cast<T>(word >> 8) * T{0x1p-24}; });
  return {SearchName(DTypeOf<T>(), columns, work.weight), std::move(input).Finish(),
          std::vector(columns, boundaries)};
}

Trial TypicalShuffle(const Workload& work) {
  TensorBuilder input =
      Matrix<uint8_t>(std::max<size_t>(1, work.input_bytes / work.weight), work.weight);
  const std::vector<uint32_t> words = RandomWords(DivideRoundingUp(input.size(), sizeof(uint32_t)));
  std::memcpy(input.data(), words.data(), input.size());
  return {
      fmt::format("StatelessShuffle of {}-byte rows", work.weight), std::move(input).Finish(), {}};
}

std::vector<float> AwkwardBoundaries(Random& random, size_t count) {
  using Limits = std::numeric_limits<float>;
  std::vector<float> boundaries = {0, 0x1.000002p24F, 0x1.000002p60F};
  for (const float edge : {Limits::infinity(), Limits::max(), Limits::min(), 1e-40F, 0.1F}) {
    boundaries.insert(boundaries.end(), {edge, -edge});
  }
  while (boundaries.size() < count) {
    const auto digits = static_cast<float>(static_cast<int32_t>(random()));
    boundaries.push_back(std::ldexp(digits, static_cast<int>(random() % 72) - 40));
  }
  boundaries.resize(count);
  std::ranges::sort(boundaries);
  return boundaries;
}

template <typename T>
T AwkwardValue(Random& random, std::span<const float> boundaries) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const float boundary = boundaries.empty() ? 0 : boundaries[random() % boundaries.size()];
  const auto any = static_cast<Bits>(random());
  const bool fits = std::abs(boundary) < static_cast<float>(std::numeric_limits<T>::max());
  if (random() % 8 == 0 || (std::is_integral_v<T> && !fits)) return std::bit_cast<T>(any);
  Bits bits = std::bit_cast<Bits>(static_cast<T>(boundary)) + any % 3 - 1;
  if (std::is_integral_v<T> && random() % 2 == 0) {
    // Halfway to the float below, where rounding twice would show.
    bits -= static_cast<Bits>((boundary - std::nextafter(boundary, -INFINITY)) / 2);
  }
  return std::bit_cast<T>(bits);
}

template <typename T>
Tensor AwkwardValues(Random& random, size_t rows, std::span<const std::vector<float>> columns) {
  TensorBuilder input = Matrix<T>(rows, columns.size());
  for (size_t i = 0; i < input.size(); ++i) {
    input.values<T>()[i] = AwkwardValue<T>(random, columns[i % columns.size()]);
  }
  return std::move(input).Finish();
}

}  // namespace

absl::StatusOr<Tensor> Trial::Run(OpContext context) const {
  if (boundaries.empty()) {
    ASSIGN_OR_RETURN(ShuffleResult result, StatelessShuffle(context, input, {.seed = {1, 2}}));
    return std::move(result.output);
  }
  return BucketizeColumns(
      context, input, std::vector<std::span<const float>>(boundaries.begin(), boundaries.end()));
}

absl::StatusOr<Tensor> Trial::RunOn(Offload& offload, ThreadPool* pool) const {
  OpContext context(pool);
  context.set_offload(&offload);
  const uint64_t device_calls = offload.counts().device_calls;
  absl::StatusOr<Tensor> output = Run(context);
  if (!output.ok() || offload.counts().device_calls != device_calls) return output;
  return Error(absl::StatusCode::kInternal, "{} did not run on the device: {}", name,
               MessageOf(offload.last_fallback()));
}

Trial TypicalTrial(const Workload& work) {
  // clang-format off
  switch (work.kind) {
    case Kind::kSearch4: return TypicalSearch<float>(work, 1);
    case Kind::kSearch8: return TypicalSearch<double>(work, 1);
    case Kind::kColumnSearch4: return TypicalSearch<float>(work, kTypicalColumns);
    case Kind::kColumnSearch8: return TypicalSearch<double>(work, kTypicalColumns);
    case Kind::kGather: break;
  }
  // clang-format on
  return TypicalShuffle(work);
}

Trial AwkwardSearch(DType dtype, size_t rows, size_t columns, size_t most_boundaries) {
  Random random(rows + most_boundaries);
  Trial trial = {SearchName(dtype, columns, most_boundaries), {}, {}};
  for (size_t count = most_boundaries; trial.boundaries.size() < columns; count /= 5) {
    trial.boundaries.push_back(AwkwardBoundaries(random, count));
  }
  const auto values = dtype == DType::kFloat    ? AwkwardValues<float>
                      : dtype == DType::kDouble ? AwkwardValues<double>
                      : dtype == DType::kInt32  ? AwkwardValues<int32_t>
                                                : AwkwardValues<int64_t>;
  trial.input = values(random, rows, trial.boundaries);
  return trial;
}

}  // namespace tensorops::offload
