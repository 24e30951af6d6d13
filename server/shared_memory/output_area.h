#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/tensor/builder.h"
#include "server/shared_memory/region.h"

namespace tensorops::server {

// The end of a region, shared out among the outputs of one call. Each starts on a cache line.
//
// Steps ask for their buffers in any order. So that like calls get like replies, which a client
// need not decode again, each output is first offered the buffer that the last call made for it.
class OutputArea final : public OutputMemory {
 public:
  // `offset` must be inside the region, or at its end.
  OutputArea(std::shared_ptr<Region> region, size_t offset, size_t outputs);

  std::shared_ptr<char> Allocate(size_t output, size_t bytes) override;

  // The output's offset in the region, to which it is copied if it was made elsewhere. Absent for
  // strings, and if it does not fit.
  std::optional<size_t> Store(size_t output, const Tensor& tensor);
  // Lays out the buffers for the next call.
  void Remember(std::span<const Tensor> outputs) const;

 private:
  const std::shared_ptr<Region> region_;
  const size_t start_;
  // Where each reserved buffer starts, and then where the last one ends. It may be empty.
  std::vector<size_t> reserved_;
  std::atomic<size_t> next_;
};

}  // namespace tensorops::server
