#pragma once

#include <string>
#include <vector>

#include "tensorops/tensor.h"

// The "table" format: aligned text for people, in which a string is always quoted and escaped.
namespace tensorops::cli {

// Lines up the cells of rows that have equally many.
class Grid {
 public:
  enum class Align { kLeft, kRight };

  explicit Grid(Align align) : align_(align) {}

  void Add(std::vector<std::string> row);
  // The rows added since the last call. Columns never get narrower.
  std::string Take();

 private:
  Align align_;
  std::vector<size_t> widths_;
  std::vector<std::vector<std::string>> rows_;
};

// Each row of the first axis on one line.
std::vector<std::string> DisplayRows(const Tensor& tensor);

}  // namespace tensorops::cli
