#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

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

// On one line, as nested lists.
std::string DisplayText(const Tensor& tensor);
// Each row of the first axis on one line.
std::vector<std::string> DisplayRows(const Tensor& tensor);

// The type, then a line for each row. A scalar is only its value.
absl::StatusOr<std::unique_ptr<TensorWriter>> MakeDisplayWriter(Output& output,
                                                                const TensorSpec& spec);
std::unique_ptr<MapWriter> MakeDisplayMapWriter(Output& output, const MapInfo& info);

}  // namespace tensorops::cli
