#pragma once

#include <cstddef>
#include <span>

namespace tensorops::cpu {

enum class RowType { kFloat, kHalf, kBfloat16 };

// While one exists, this thread's arithmetic takes and gives subnormals as zero, as TensorFlow's
// does. The functions below need one; it is apart from them because switching costs more than a
// row.
class SubnormalsFlushed {
 public:
  SubnormalsFlushed();
  ~SubnormalsFlushed();
  SubnormalsFlushed(const SubnormalsFlushed&) = delete;
  SubnormalsFlushed& operator=(const SubnormalsFlushed&) = delete;

 private:
  const size_t previous_mode_;
};

// Consecutive rows out of a sequence that is cut into bags.
struct RowRun {
  RowType type;
  // The elements of a row.
  size_t row_size;
  // The place of rows[0] in the sequence.
  size_t first;
  // They need no alignment, and need not be in the cache. A null one is left out.
  std::span<const char* const> rows;
};

// Adds each row in turn to the sum of its bag, in float32. Bag i has the rows from splits[i] to
// splits[i + 1], and the i-th sum; bag 0 is that of the run's first row. A sum starts from zero at
// its bag's first row, and an empty bag's is not touched.
void AddToBags(const SubnormalsFlushed&, const RowRun& run, const size_t* splits, float* sums);

void DivideSums(const SubnormalsFlushed&, float divisor, std::span<float> sums);

}  // namespace tensorops::cpu
