#include "client/formats/word2vec_spaces.h"

#include <algorithm>
#include <cmath>

#include "client/io/text.h"
#include "core/base/bytes.h"

namespace tensorops::cli {
namespace {

bool IsControlByte(char byte) { return static_cast<unsigned char>(byte) < ' '; }

// Whether `bytes` start with a token that is text, or are the end of the file.
bool StartsCleanEntry(std::string_view bytes) {
  if (bytes.find_first_not_of("\r\n") == bytes.npos) return true;
  if (bytes.starts_with('\n')) bytes.remove_prefix(1);
  const std::string_view token = bytes.substr(0, bytes.find(' '));
  return !token.empty() && token.size() < bytes.size() &&
         std::none_of(token.begin(), token.end(), IsControlByte) && IsUtf8(token);
}

// Text and misaligned floats have arbitrary exponents, which trained weights do not.
bool HasUsualMagnitudes(std::string_view row) {
  for (size_t offset = 0; offset < row.size(); offset += sizeof(float)) {
    const float magnitude = std::abs(LoadUnaligned<float>(row.data() + offset));
    const bool is_usual = magnitude == 0 || (magnitude > 1e-15f && magnitude < 1e9f);
    if (!is_usual) return false;
  }
  return true;
}

}  // namespace

size_t CountRestOfToken(std::string_view bytes, size_t row_bytes) {
  constexpr size_t kLongestRest = 256;
  const size_t limit = std::min(kLongestRest, bytes.size() - row_bytes);
  // Some rows start with text and a space by chance. So a row is taken to start later only if the
  // file makes sense that way and not as it stands.
  const auto makes_sense_at = [&](size_t start) {
    return HasUsualMagnitudes(bytes.substr(start, row_bytes)) &&
           StartsCleanEntry(bytes.substr(start + row_bytes));
  };
  for (size_t end = 0; end < limit && !IsControlByte(bytes[end]); ++end) {
    if (bytes[end] == ' ' && makes_sense_at(end + 1) && IsUtf8(bytes.substr(0, end))) {
      return makes_sense_at(0) ? 0 : end + 1;
    }
  }
  return 0;
}

}  // namespace tensorops::cli
