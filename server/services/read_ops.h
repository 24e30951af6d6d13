#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/maps/map_ops.h"
#include "core/runtime/context.h"
#include "tensorops/op_types.h"
#include "tensorops/v1/maps.pb.h"
#include "tensorops/v1/ops.pb.h"

// The ops that change nothing, each decoded and run by one function that serves both its RPC and
// its pipeline step.
namespace tensorops::server {

// Where an op's arguments come from, and where its results go.
class OpCall {
 public:
  virtual ~OpCall() = default;

  virtual OpContext& context() = 0;
  // For what is decoded from the request.
  virtual Budget& request_budget() = 0;
  // What stands in for a field of the request. Nothing, outside a pipeline.
  virtual std::span<const Tensor> Supplied(std::string_view field) const = 0;
  virtual absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor& message) = 0;
  // The map lasts as long as the call.
  virtual absl::StatusOr<const Map*> OpenMap(std::string_view name) = 0;
  virtual LookupCounts& counts() = 0;
  // Sets a Tensor field of the response, or adds to a repeated one.
  virtual absl::Status Give(int field_number, const Tensor& tensor) = 0;
};

absl::Status RunOp(OpCall& call, const v1::BucketizeRequest& request);
absl::Status RunOp(OpCall& call, const v1::StatelessShuffleRequest& request);
absl::Status RunOp(OpCall& call, const v1::MergeDedupDataRequest& request);
absl::Status RunOp(OpCall& call, const v1::SplitDedupDataRequest& request);
absl::Status RunOp(OpCall& call, const v1::TensorMapLookupRequest& request);
absl::Status RunOp(OpCall& call, const v1::BatchLookupRequest& request);

// The parts of those that a pipeline checks ahead of its runs.

struct BoundaryLists {
  // They view the request, or what the call supplies.
  absl::InlinedVector<std::span<const float>, 1> lists;
  bool per_column = false;
};

absl::StatusOr<BoundaryLists> DecodeBoundaries(OpCall& call, const v1::BucketizeRequest& request);
absl::StatusOr<ShuffleOptions> DecodeShuffleOptions(OpCall& call,
                                                    const v1::StatelessShuffleRequest& request);
DedupOptions DecodeDedupOptions(const v1::EmbeddingConfig& config);
absl::StatusOr<DedupOptions> DecodeSplitOptions(const v1::SplitDedupDataRequest& request);
// None if the lookup is not pooled. `shapes_bags` tells that row_splits or skip_key is given.
absl::StatusOr<std::optional<Combiner>> DecodeCombiner(int number, bool shapes_bags);

}  // namespace tensorops::server
