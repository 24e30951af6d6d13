#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tensorops::cli {

// Nothing if `bytes` are not valid in `encoding`, which is a name that iconv knows.
std::optional<std::string> ToUtf8(const char* encoding, std::string_view bytes);

bool IsUtf8(std::string_view bytes);

// `text` with \xNN in place of whatever could steer a terminal, except the bytes in `kept`.
std::string Printable(std::string_view text, std::string_view kept = "");

// "1 row", "2 rows".
std::string Counted(size_t count, std::string_view one, std::string_view many);

}  // namespace tensorops::cli
