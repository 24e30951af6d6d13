#pragma once

#include <absl/functional/function_ref.h>

#include <string>
#include <string_view>

#include "client/cli/io/input.h"
#include "client/cli/io/literal.h"

// JSON's syntax. This is the only part of the command that includes the JSON library.
namespace tensorops::cli {

absl::StatusOr<Literal> ParseJson(Input& input);

// Gives `visit` each item of the outermost list or object as soon as it has been read, with the
// kind of that container, and keeps none.
absl::Status ForEachJsonItem(Input& input,
                             absl::FunctionRef<absl::Status(Literal::Kind, Literal)> visit);

// INVALID_ARGUMENT unless `text` is UTF-8.
absl::StatusOr<std::string> QuoteJson(std::string_view text);
absl::StatusOr<std::string> UnquoteJson(std::string_view quoted);

}  // namespace tensorops::cli
