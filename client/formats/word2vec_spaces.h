#pragma once

#include <cstddef>
#include <string_view>

namespace tensorops::cli {

// Binary word2vec ends a token at its first space, but writers do not check for "new york". A
// reader would take "york " for the start of the row, and the end of the row for the next token.
//
// `bytes` follow an entry's first space. If they start with more of the token, this gives the
// length of that part with the space that ends it. Otherwise it gives zero.
size_t CountRestOfToken(std::string_view bytes, size_t row_bytes);

}  // namespace tensorops::cli
