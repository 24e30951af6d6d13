#pragma once

#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace tensorops::server {

// The rest of a UTF-8 file, less the byte-order mark that some editors put first.
inline std::string ReadText(std::istream& file) {
  std::ostringstream bytes;
  bytes << file.rdbuf();
  std::string text = std::move(bytes).str();
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

inline std::optional<std::string> ReadTextFile(const std::string& path) {
  std::ifstream file(path);
  return file ? std::optional(ReadText(file)) : std::nullopt;
}

}  // namespace tensorops::server
