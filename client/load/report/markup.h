#pragma once

#include <absl/strings/str_replace.h>

#include <string>
#include <string_view>

#include "client/cli/io/text.h"

namespace tensorops::load {

// Any bytes, as HTML that shows them and does nothing else, in an element or a quoted attribute.
inline std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(
      cli::Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace tensorops::load
