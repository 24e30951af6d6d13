#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/runtime/budget.h"
#include "tensorops/pipeline.h"
#include "tensorops/tensor.h"
#include "wire/message_writer.h"

// The bodies of the Open Inference Protocol's inference over HTTP: JSON, and after it the contents
// of any tensors that use Triton's binary extension. A request and a response have the same form.
namespace tensorops::http {

// The header that gives the length of the JSON, if binary contents follow it.
constexpr char kJsonLengthHeader[] = "Inference-Header-Content-Length";

using Parameter = std::variant<bool, int64_t, uint64_t, double, std::string>;

struct InferenceTensor {
  std::string name;
  // Such as "FP32". A request's outputs have neither this nor a shape.
  std::string datatype = {};
  Shape shape = {};
  ByName<Parameter> parameters = {};
  // As raw contents have them in gRPC. Absent for a tensor in shared memory.
  std::optional<wire::MessageWriter::Piece> contents = {};
  // Whether the contents follow the JSON.
  bool is_binary = false;
};

struct InferenceBody {
  // Each is left out if it is empty.
  std::string model_name = {};
  std::string model_version = {};
  std::string id = {};
  ByName<Parameter> parameters = {};
  std::vector<InferenceTensor> inputs = {};
  std::vector<InferenceTensor> outputs = {};
};

// `json_length` is the value of kJsonLengthHeader. Binary contents share `body`. Whatever it
// allocates is charged to `budget` first. INVALID_ARGUMENT names the field.
//
// Integers are exact, and may be in quotes. A float is rounded once, and may be NaN, Infinity or
// -Infinity, in quotes or not. Data may be flat, or nested as its shape says.
absl::StatusOr<InferenceBody> ReadInferenceBody(const wire::MessageWriter::Piece& body,
                                                std::optional<std::string_view> json_length,
                                                Budget& budget);

struct WrittenBody {
  wire::MessageWriter bytes;
  // For kJsonLengthHeader, if binary contents follow.
  std::optional<size_t> json_length = {};
};

// Any reader that takes a float for a double gets it exactly. Those that JSON has no number for are
// in quotes. INVALID_ARGUMENT for a string that is not UTF-8, unless its tensor is binary.
absl::StatusOr<WrittenBody> WriteInferenceBody(const InferenceBody& body, Budget& budget);

// With its quotes. Text that is not UTF-8 is first escaped as in C.
std::string JsonString(std::string_view text);

}  // namespace tensorops::http
