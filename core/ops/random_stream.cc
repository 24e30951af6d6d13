#include "core/ops/random_stream.h"

#include "core/base/status.h"

namespace tensorops {
namespace {

using cpu::RandomStream;
using Cipher = RandomStream::Cipher;

// TensorFlow encrypts a Philox seed under this key, so that similar seeds give unrelated streams.
constexpr uint64_t kSeedScramblingKey = 0x02461e293ec8f720;

uint64_t Join(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

RandomStream StreamFromSeed(Cipher cipher, uint64_t first, uint64_t second) {
  if (cipher == Cipher::kThreeFry2x32) {
    return {cipher, Join(static_cast<uint32_t>(first), static_cast<uint32_t>(second))};
  }
  std::array<uint32_t, 4> mixed;
  cpu::RandomWords({cipher, kSeedScramblingKey, {first, second}}, 0, mixed);
  return {cipher, Join(mixed[0], mixed[1]), {0, Join(mixed[2], mixed[3])}};
}

}  // namespace

absl::StatusOr<RandomStream> StreamFor(const ShuffleOptions& options) {
  const auto& [seed, key, counter, alg, return_permutation] = options;
  if (alg != RngAlgorithm::kPhilox && alg != RngAlgorithm::kThreeFry) {
    return InvalidArgument("alg is {}, but must be Philox (1) or ThreeFry (2)",
                           static_cast<int>(alg));
  }
  const bool philox = alg == RngAlgorithm::kPhilox;
  const Cipher cipher = philox ? Cipher::kPhilox4x32 : Cipher::kThreeFry2x32;

  if (seed.empty() == (key.empty() && counter.empty())) {
    return InvalidArgument(
        "give either seed, or key and counter, but got {} elements of seed, {} of key and {} of "
        "counter",
        seed.size(), key.size(), counter.size());
  }
  if (!seed.empty()) {
    if (seed.size() != 2) return InvalidArgument("seed has {} elements, but needs 2", seed.size());
    return StreamFromSeed(cipher, static_cast<uint64_t>(seed[0]), static_cast<uint64_t>(seed[1]));
  }
  if (key.size() != 1) return InvalidArgument("key has {} elements, but needs 1", key.size());
  if (counter.size() < (philox ? 2 : 1)) {
    return InvalidArgument("counter has {} elements, but {}", counter.size(),
                           philox ? "Philox needs 2" : "ThreeFry needs 1");
  }
  return RandomStream{cipher, key[0], {counter[0], philox ? counter[1] : 0}};
}

}  // namespace tensorops
