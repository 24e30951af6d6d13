#pragma once

#include <memory>
#include <string_view>

#include "client/cli/io/input.h"
#include "client/cli/io/output.h"
#include "client/cli/io/streams.h"

// NumPy's .npy files, versions 1 to 3.
namespace tensorops::cli {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Takes either byte order, and fixed-width strings. An array in Fortran order is read whole,
// because each of its rows is spread over all of the file. Pickled objects are refused.
absl::StatusOr<std::unique_ptr<TensorReader>> MakeNpyReader(Input& input);

// INVALID_ARGUMENT for bfloat16, which NumPy lacks, and for strings, which it would pad.
absl::StatusOr<std::unique_ptr<TensorWriter>> MakeNpyWriter(Output& output, const TensorSpec& spec);

}  // namespace tensorops::cli
