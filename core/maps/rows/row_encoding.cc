#include "core/maps/rows/row_encoding.h"

namespace tensorops {

std::vector<const RowEncoding*>& RowEncodings() {
  static std::vector<const RowEncoding*> encodings = {
      // One line for each, such as: &kHalfRows,
  };
  return encodings;
}

}  // namespace tensorops
