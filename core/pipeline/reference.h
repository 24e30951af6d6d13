#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <optional>
#include <string_view>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"

namespace tensorops {

// INVALID_ARGUMENT, naming `field`, unless `name` is 1 to 128 of A-Z a-z 0-9 _.
absl::Status CheckPipelineName(std::string_view field, std::string_view name);

// A decimal number without a sign or leading zeros, so that each has one spelling.
std::optional<size_t> ParseIndex(std::string_view text);

// `source`, `source.field` or `source.field.element`, each with an optional `[...,column]`. It
// views the text that it was parsed from.
struct Reference {
  static absl::StatusOr<Reference> Parse(std::string_view text);

  std::string_view source;
  std::string_view field = {};
  std::optional<size_t> element = {};
  std::optional<size_t> column = {};
};

// INVALID_ARGUMENT unless the last axis has that column. A size of -1 has any.
absl::Status CheckColumn(const Shape& shape, size_t column);

// tensor[..., column].
absl::StatusOr<Tensor> TakeColumn(const Tensor& tensor, size_t column, Budget& budget);

}  // namespace tensorops
