#pragma once

#include <array>

#include "client/formats/format.h"

namespace tensorops::cli::parquet {

// For the key and the value: whether its strings are declared to be text.
using TextSides = std::array<bool, 2>;

// Writes the columns "key" and "value". The declaration comes before any row, so at a string that
// is not UTF-8 the writer clears its side in `text` and fails, and the map must be written again.
StatusOrPtr<MapWriter> MakeEntryWriter(Output& output, const MapInfo& map, TextSides& text);

}  // namespace tensorops::cli::parquet
