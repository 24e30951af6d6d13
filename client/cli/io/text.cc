#include "client/cli/io/text.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <cstdint>

namespace tensorops::cli {
namespace {

// The length of the control character that starts some UTF-8, or zero.
size_t ControlLength(std::string_view text) {
  const auto starts_within = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, first.size());
    return first <= start && start <= last;
  };
  if (static_cast<uint8_t>(text[0]) < ' ' || text[0] == '\x7f') return 1;
  if (starts_within("\xc2\x80", "\xc2\x9f")) return 2;
  // Line separators, and the marks that reverse the direction of what follows.
  // NOLINTBEGIN(misc-misleading-bidirectional)
  const bool reorders = starts_within("\xe2\x80\xa8", "\xe2\x80\xae") ||
                        starts_within("\xe2\x81\xa6", "\xe2\x81\xa9");
  // NOLINTEND(misc-misleading-bidirectional)
  return reorders ? 3 : 0;
}

bool IsAscii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

}  // namespace

std::optional<std::string> ToUtf8(const char* encoding, std::string_view bytes) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  constexpr size_t kLongestCharacter = 4;
  std::string text(bytes.size() * kLongestCharacter, '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left != 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

bool IsUtf8(std::string_view bytes) {
  return std::all_of(bytes.begin(), bytes.end(), IsAscii) || ToUtf8("UTF-8", bytes).has_value();
}

std::string Printable(std::string_view text, std::string_view kept) {
  const bool is_utf8 = IsUtf8(text);
  std::string printable;
  size_t bytes_to_escape = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (bytes_to_escape == 0 && kept.find(text[i]) == kept.npos) {
      bytes_to_escape = is_utf8 || IsAscii(text[i]) ? ControlLength(text.substr(i)) : 1;
    }
    if (bytes_to_escape == 0) {
      printable += text[i];
    } else {
      printable += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[i]));
      --bytes_to_escape;
    }
  }
  return printable;
}

std::string Counted(size_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

}  // namespace tensorops::cli
