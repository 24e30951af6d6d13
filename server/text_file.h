#pragma once

#include <istream>
#include <iterator>
#include <string>

namespace tensorops::server {

// The rest of a UTF-8 file, less the byte-order mark that some editors put first.
inline std::string ReadText(std::istream& file) {
  std::string text(std::istreambuf_iterator<char>(file), {});
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

}  // namespace tensorops::server
