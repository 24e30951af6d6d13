#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "tensorops/tensor.h"

// The options and results of the stateless ops. ops.proto documents each field.
namespace tensorops {

enum class RngAlgorithm { kPhilox = 1, kThreeFry = 2 };

// Give either `seed`, or `key` and `counter`.
struct ShuffleOptions {
  std::vector<int64_t> seed = {};
  std::vector<uint64_t> key = {};
  std::vector<uint64_t> counter = {};
  RngAlgorithm alg = RngAlgorithm::kPhilox;
  bool return_permutation = false;
};

struct ShuffleResult {
  Tensor output;
  std::optional<Tensor> permutation = {};
};

struct DedupOptions {
  // Cores per replica, if SPMD sharding is enabled.
  std::optional<int32_t> spmd_cores = {};
  // SplitDedupData only. They default to the dtypes of its input.
  std::optional<DType> integer_type = {};
  std::optional<DType> float_type = {};
};

struct DedupVectors {
  Tensor integer_tensor;
  Tensor float_tensor;
};

struct HashOptions {
  int64_t num_bins = 0;
  // A scalar, which gets bin 0 to itself.
  std::optional<Tensor> mask_value = {};
  // The key of SipHash-2-4. Without it, the hash is FarmHash's Fingerprint64.
  std::optional<std::array<uint64_t, 2>> salt = {};
  // For integers: use floor modulo instead of a hash.
  bool modulo = false;
};

enum class EncodeMode { kOneHot = 1, kMultiHot = 2, kCount = 3 };

enum class TextSplit { kNone = 0, kWhitespace = 1, kCharacter = 2 };

struct TokenizeOptions {
  // These two change only ASCII characters.
  bool lower = false;
  bool strip_punctuation = false;
  TextSplit split = TextSplit::kNone;
  // The widths of the n-grams to give, in order. None is the same as {1}.
  std::vector<int32_t> ngrams = {};
  // How many to give for each string, padded with empty ones. Zero for as many as any has.
  int64_t length = 0;
};

}  // namespace tensorops
