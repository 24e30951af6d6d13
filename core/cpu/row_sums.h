#pragma once

#include <cstddef>
#include <span>

#include "core/cpu/row_type.h"

namespace tensorops::cpu {

// While one exists, this thread's arithmetic takes and gives subnormals as zero, as TensorFlow's
// does. It is apart from the kernels because switching costs more than a row.
class SubnormalsFlushed {
 public:
  SubnormalsFlushed();
  ~SubnormalsFlushed();
  SubnormalsFlushed(const SubnormalsFlushed&) = delete;
  SubnormalsFlushed& operator=(const SubnormalsFlushed&) = delete;

 private:
  const size_t previous_mode_;
};

// How a row of elements x, with the weight w, joins its bag's sum.
enum class Accumulation {
  // sum + w * x, with the product rounded. A quantised x is fma(scale, code, bias).
  kRounded,
  // fma(w, x, sum); for a quantised row, fma(w * scale, code, sum + w * bias).
  kFused,
  // The bag's first row, and then each x that is greater.
  kGreatest,
};

// Consecutive rows out of a sequence that is cut into bags.
struct RowRun {
  RowType type;
  Accumulation accumulation;
  // The elements of a row.
  size_t row_size;
  // The index of rows[0] in the sequence.
  size_t first;
  // The rows need no alignment, and need not be in the cache. A null row is left out.
  std::span<const char* const> rows;
  // Null, or one for each row.
  const float* weights = nullptr;
  // Null, or one for each row: if not null, the kFloat row that takes the place of a null one.
  const char* const* stand_ins = nullptr;
  // Whether the first row's bag has taken in a row before this run.
  bool continues = false;
};

// Adds each row in turn to the sum of its bag, in float32. Bag i has the rows from splits[i] to
// splits[i + 1], and the i-th sum; bag 0 is that of the run's first row. A sum starts from zero,
// and an empty bag's is not touched.
void AddToBags(const RowRun& run, const size_t* splits, float* sums);

void DivideSums(float divisor, std::span<float> sums);

}  // namespace tensorops::cpu
