#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorops::cpu {

// An endless sequence of 32-bit words: the encryptions of consecutive counters under `key`.
struct RandomStream {
  enum class Cipher { kPhilox4x32, kThreeFry2x32 };

  Cipher cipher = Cipher::kPhilox4x32;
  uint64_t key = 0;
  // Low half first. ThreeFry's counter is the low half alone. Both wrap around.
  std::array<uint64_t, 2> counter = {};
};

// Fills `words`, fewer than 2^32, with the stream's words from `first` on, a multiple of four.
void RandomWords(const RandomStream& stream, size_t first, std::span<uint32_t> words);

// The steps of a Fisher-Yates shuffle of `rows` rows, fewer than 2^31, from step `first` on, a
// multiple of four. Step i swaps row i with row i + word[i] % (rows - i), which goes in `partners`.
void DrawSwapPartners(const RandomStream& stream, size_t rows, size_t first,
                      std::span<uint32_t> partners);

}  // namespace tensorops::cpu
