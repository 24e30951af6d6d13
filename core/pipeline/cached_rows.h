#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/base/mutex.h"
#include "core/pipeline/item_cache.h"
#include "core/pipeline/step.h"
#include "core/tensor/builder.h"

namespace tensorops {

// What a step's rows are a function of, beside the same rows of its sources. Thread-safe.
class RowFunction {
 public:
  // The function for as long as its basis is the same.
  struct Version {
    // Random, so that its digests are those of no other version, and nobody can aim at them.
    ItemCache::Digest seed;
    // Of one row of each output. Empty until a run has shown them.
    std::vector<TensorSpec> outputs = {};
    // The bytes of those together.
    size_t width = 0;
  };

  // `basis` is whatever could change the function. Null if its rows are not to be cached: while the
  // basis keeps changing, or if `keeps_rows_apart` has said no for this one.
  std::shared_ptr<const Version> VersionFor(std::span<const uint64_t> basis,
                                            absl::FunctionRef<bool()> keeps_rows_apart);
  // Gives whether the version is still current, and has these outputs now.
  bool NoteOutputs(const Version& version, const std::vector<TensorSpec>& outputs, size_t width);

 private:
  using Clock = std::chrono::steady_clock;

  Mutex mutex_;
  std::vector<uint64_t> basis_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point changed_at_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
  Clock::time_point settles_at_ ABSL_GUARDED_BY(mutex_);
  // None until the basis has settled.
  std::optional<std::shared_ptr<const Version>> version_ ABSL_GUARDED_BY(mutex_);
};

// The outputs of one run of such a step: the rows that the cache has, and then those computed.
class CachedRows {
 public:
  // Both must outlive it.
  CachedRows(ItemCache& cache, RowFunction& function,
             std::shared_ptr<const RowFunction::Version> version)
      : cache_(cache), function_(function), version_(std::move(version)) {}

  // `sources` have the same number of rows, which is not zero.
  absl::Status Find(OpContext& context, std::span<const Tensor> sources);
  bool has_missing() const { return !missing_.empty(); }
  // The rows of a source that have to be computed.
  absl::StatusOr<Tensor> MissingRows(const Tensor& source, Budget& budget) const;
  // Takes the outputs for those rows, if there are any, and gives them for all rows.
  absl::StatusOr<Tensors> Complete(Tensors computed) &&;

 private:
  ItemCache& cache_;
  RowFunction& function_;
  const std::shared_ptr<const RowFunction::Version> version_;
  size_t rows_ = 0;
  std::vector<TensorBuilder> outputs_;
  std::vector<size_t> missing_;
  // After Find, those of the missing rows.
  std::vector<ItemCache::Digest> digests_;
};

}  // namespace tensorops
