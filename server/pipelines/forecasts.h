#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "core/pipeline/step.h"
#include "server/pipelines/step_fields.h"
#include "server/services/read_ops.h"

// What can be told of each op before it runs: that it cannot succeed, and what it will give.
namespace tensorops::server {

struct KnownStep {
  ValueSpec Spec(std::string_view field) const { return fields.Spec(field, forecast); }

  const StepFields& fields;
  const StepForecast& forecast;
  // Decodes the request. It supplies nothing for a bound field.
  OpCall& constants;
};

// A field of an op's response, and an element of it if it is repeated.
struct ResultPlace {
  int field_number;
  size_t element;
};

absl::Status CheckOp(const KnownStep& step, const v1::BucketizeRequest& request);
absl::Status CheckOp(const KnownStep& step, const v1::StatelessShuffleRequest& request);
absl::Status CheckOp(const KnownStep& step, const v1::MergeDedupDataRequest& request);
absl::Status CheckOp(const KnownStep& step, const v1::SplitDedupDataRequest& request);
absl::Status CheckOp(const KnownStep& step, const v1::TensorMapLookupRequest& request);
absl::Status CheckOp(const KnownStep& step, const v1::BatchLookupRequest& request);

// For a step that has passed CheckOp.
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::BucketizeRequest& request,
                                  ResultPlace result);
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::StatelessShuffleRequest& request,
                                  ResultPlace result);
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::MergeDedupDataRequest& request,
                                  ResultPlace result);
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::SplitDedupDataRequest& request,
                                  ResultPlace result);
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::TensorMapLookupRequest& request,
                                  ResultPlace result);
absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::BatchLookupRequest& request,
                                  ResultPlace result);

}  // namespace tensorops::server
