#include "core/pipeline/cached_rows.h"

#include <farmhash.h>

#include <algorithm>
#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/ops/scratch.h"
#include "core/tensor/packed_strings.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

// Rows that are outdated sooner than this would only push others out of the cache.
constexpr std::chrono::seconds kShortestLife(1);

size_t RowsOf(const Tensor& tensor) { return static_cast<size_t>(tensor.shape()[0]); }
size_t WidthOf(const Tensor& tensor) { return tensor.bytes().size() / RowsOf(tensor); }

TensorSpec RowSpecOf(const Tensor& tensor) {
  return {tensor.dtype(), Shape(tensor.shape().begin() + 1, tensor.shape().end())};
}

// Two rows give the same text only if they are equal, since a version fixes their shapes.
void AppendRow(const Tensor& source, size_t width, size_t row, std::string& text) {
  if (source.dtype() != DType::kString) {
    text.append(source.bytes().data() + row * width, width);
    return;
  }
  const size_t count = width / sizeof(std::string_view);
  AppendStrings(text, source.values<std::string_view>().subspan(row * count, count));
}

void DigestRows(std::span<const Tensor> sources, const ItemCache::Digest& seed, size_t first,
                std::span<ItemCache::Digest> digests) {
  absl::InlinedVector<size_t, 32> widths;
  for (const Tensor& source : sources) widths.push_back(WidthOf(source));
  std::string text;
  for (size_t row = first; ItemCache::Digest & digest : digests) {
    text.clear();
    for (size_t i = 0; i < sources.size(); ++i) AppendRow(sources[i], widths[i], row, text);
    const util::uint128_t hash =
        util::Hash128WithSeed(text.data(), text.size(), util::Uint128(seed[0], seed[1]));
    digest = {util::Uint128Low64(hash), util::Uint128High64(hash)};
    ++row;
  }
}

}  // namespace

std::shared_ptr<const RowFunction::Version> RowFunction::VersionFor(
    std::span<const uint64_t> basis, absl::FunctionRef<bool()> keeps_rows_apart) {
  const Lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (!std::ranges::equal(basis, basis_)) {
    basis_.assign(basis.begin(), basis.end());
    version_.reset();
    settles_at_ = now < changed_at_ + kShortestLife ? now + kShortestLife : now;
    changed_at_ = now;
  }
  if (now < settles_at_) return nullptr;
  if (!version_) {
    version_ =
        keeps_rows_apart() ? std::make_shared<Version>(Version{{NewId(), NewId()}}) : nullptr;
  }
  return *version_;
}

bool RowFunction::NoteOutputs(const Version& version, const std::vector<TensorSpec>& outputs,
                              size_t width) {
  const Lock lock(mutex_);
  const std::shared_ptr<const Version> current = version_.value_or(nullptr);
  if (current == nullptr || current->seed != version.seed) return false;
  if (!current->outputs.empty()) return current->outputs == outputs;
  version_ = std::make_shared<Version>(Version{version.seed, outputs, width});
  return true;
}

absl::Status CachedRows::Find(OpContext& context, std::span<const Tensor> sources) {
  Budget& budget = context.budget();
  rows_ = RowsOf(sources[0]);
  RETURN_IF_ERROR(budget.Charge("items", rows_, sizeof(ItemCache::Digest) + sizeof(size_t)));
  ASSIGN_OR_RETURN(auto found, Scratch<bool>::Create("items", rows_, budget));
  digests_.resize(rows_);
  size_t row_bytes = 1;
  for (const Tensor& source : sources) row_bytes += WidthOf(source) + TextBytes(source) / rows_;
  std::vector<ItemCache::Part<char>> parts;
  for (const TensorSpec& row : version_->outputs) {
    ASSIGN_OR_RETURN(
        TensorBuilder output,
        TensorBuilder::Create("output", row.dtype, Concatenate({sources[0].shape()[0]}, row.shape),
                              budget));
    parts.push_back({output.data(), output.size() / rows_ * ElementBytes(row.dtype)});
    row_bytes += parts.back().width;
    outputs_.push_back(std::move(output));
  }
  std::ranges::fill(found.values(), false);
  const size_t grain = DivideRoundingUp(128 * kKiB, row_bytes);
  RETURN_IF_ERROR(context.ForRanges(rows_, grain, [&](size_t begin, size_t end) {
    const auto digests = std::span(digests_).subspan(begin, end - begin);
    DigestRows(sources, version_->seed, begin, digests);
    if (parts.empty()) return;
    absl::InlinedVector<ItemCache::Part<char>, 4> range(parts.begin(), parts.end());
    for (ItemCache::Part<char>& part : range) part.rows += begin * part.width;
    cache_.Find(digests, range, &found.values()[begin]);
  }));
  for (size_t row = 0; row < rows_; ++row) {
    if (found.values()[row]) continue;
    digests_[missing_.size()] = digests_[row];
    missing_.push_back(row);
  }
  digests_.resize(missing_.size());
  return absl::OkStatus();
}

absl::StatusOr<Tensor> CachedRows::MissingRows(const Tensor& source, Budget& budget) const {
  if (missing_.size() == rows_) return source;
  Shape shape = source.shape();
  shape[0] = static_cast<int64_t>(missing_.size());
  ASSIGN_OR_RETURN(TensorBuilder rows,
                   TensorBuilder::Create("items", source.dtype(), shape, budget));
  const size_t width = WidthOf(source);
  for (char* next = rows.data(); const size_t row : missing_) {
    next = std::copy_n(source.bytes().data() + row * width, width, next);
  }
  if (source.dtype() != DType::kString) return std::move(rows).Finish();
  return std::move(rows).Finish(std::make_shared<Tensor>(source));
}

absl::StatusOr<Tensors> CachedRows::Complete(Tensors computed) && {
  std::vector<TensorSpec> specs;
  std::vector<ItemCache::Part<const char>> parts;
  size_t width = 0;
  for (const Tensor& output : computed) {
    width += WidthOf(output);
    specs.push_back(RowSpecOf(output));
    parts.push_back({output.bytes().data(), WidthOf(output)});
  }
  const bool fits = version_->outputs.empty() ? function_.NoteOutputs(*version_, specs, width)
                                              : !has_missing() || specs == version_->outputs;
  if (fits) cache_.Insert(digests_, parts);
  cache_.hits += rows_ - missing_.size();
  cache_.misses += missing_.size();
  if (missing_.size() == rows_) return computed;
  if (!fits) {
    return InvalidArgument("independent_rows is set, but its rows have other shapes than before");
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const char* next = parts[i].rows; const size_t row : missing_) {
      std::copy_n(next, parts[i].width, outputs_[i].data() + row * parts[i].width);
      next += parts[i].width;
    }
  }
  Tensors whole;
  for (TensorBuilder& output : outputs_) whole.push_back(std::move(output).Finish());
  return whole;
}

}  // namespace tensorops
