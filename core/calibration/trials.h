#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "core/offload/offload.h"
#include "tensorops/tensor.h"

// Ops on made-up data, with which start-up checks and times a device.
namespace tensorops::offload {

struct Trial {
  std::string name;
  Tensor input;
  // For Bucketize, a list for each column. With none, the trial is a StatelessShuffle.
  std::vector<std::vector<float>> boundaries;

  absl::StatusOr<Tensor> Run(OpContext context) const;
  // Fails, with the cause, unless the op ran on the device. No other may use `offload` meanwhile.
  absl::StatusOr<Tensor> RunOn(Offload& offload, ThreadPool* pool) const;
};

// Values spread evenly over boundaries that are, or random rows: what timings are taken on. The
// input has at most `work.input_bytes`, or one row.
Trial TypicalTrial(const Workload& work);

// Bucketize of the values on which implementations differ: each boundary and its neighbours, NaN,
// infinities, subnormals, and integers that round. Each column has fewer boundaries than the last.
Trial AwkwardSearch(DType dtype, size_t rows, size_t columns, size_t most_boundaries);

}  // namespace tensorops::offload
