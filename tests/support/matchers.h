#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/tensor/shape.h"
#include "tensorops/tensor.h"

namespace tensorops {

inline void PrintTo(const Tensor& tensor, std::ostream* out) { *out << Summary(tensor); }

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define EXPECT_OK(...) EXPECT_EQ(::tensorops::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::tensorops::StatusOf(__VA_ARGS__), absl::OkStatus())

// The value of a result that must be OK. GoogleTest turns the exception into a failure.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline bool HasCause(const absl::Status& status, absl::StatusCode code) {
  return status.code() == code;
}
inline bool HasCause(const absl::Status& status, Reason reason) {
  return ReasonOf(status) == reason;
}

// Matches a Status or StatusOr with this code or Reason, whose message contains `text`.
MATCHER_P2(Fails, cause, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return HasCause(status, cause) && MessageOf(status).find(text) != std::string_view::npos;
}

inline auto IsInvalid(const std::string& text) {
  return Fails(absl::StatusCode::kInvalidArgument, text);
}

template <typename T>
Tensor Vec(const std::vector<T>& values) {
  return Tensor::Vector(std::span<const T>(values));
}

template <typename T>
Tensor Shaped(const Shape& shape, const std::vector<T>& values) {
  return Must(Vec(values).Reshape(shape));
}

}  // namespace tensorops
