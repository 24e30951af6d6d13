#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace tensorops::offload {

// What decides whether the device or the CPU runs an op sooner.
struct Workload {
  // A search is a Bucketize of 4-byte or 8-byte values.
  enum class Kind { kSearch4, kSearch8, kColumnSearch4, kColumnSearch8, kGather };

  Kind kind;
  // Boundaries for each column, or bytes in each row. The more, the better the device fares.
  size_t weight;
  size_t input_bytes;
  // What the device must be sent besides: the boundaries, or the order of the rows.
  size_t extra_bytes = 0;
};

// The size from which the device won a kind of work at one weight, if it ever did.
struct Crossover {
  Workload::Kind kind;
  size_t weight;
  std::optional<size_t> least_input_bytes;
};

// Goes by the heaviest measured work that is no heavier than this. What is unlike anything measured
// stays on the CPU.
inline bool DeviceWins(std::span<const Crossover> crossovers, const Workload& work) {
  const Crossover* nearest = nullptr;
  for (const Crossover& crossover : crossovers) {
    if (crossover.kind != work.kind || crossover.weight > work.weight) continue;
    if (nearest == nullptr || crossover.weight > nearest->weight) nearest = &crossover;
  }
  return nearest != nullptr && nearest->least_input_bytes &&
         work.input_bytes >= *nearest->least_input_bytes && work.extra_bytes <= work.input_bytes;
}

}  // namespace tensorops::offload
