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

// Adds each row to `sums` in turn, in float32. The rows have as many elements as `sums`, and need
// no alignment. With `from_zero`, what `sums` held is ignored.
void AddRows(const SubnormalsFlushed&, RowType type, std::span<const char* const> rows,
             bool from_zero, std::span<float> sums);

void DivideSums(const SubnormalsFlushed&, float divisor, std::span<float> sums);

}  // namespace tensorops::cpu
