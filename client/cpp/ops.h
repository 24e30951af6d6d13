#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/cpp/transport.h"

namespace google::protobuf {
class Descriptor;
class FieldDescriptor;
}  // namespace google::protobuf

// The ops, as the descriptors give them. Each field of Step's `op` is one: its message is the
// request, and the RPC is the method that takes that message.
namespace tensorops::client_internal {

// A field of a request, or of a message inside it.
struct OpField {
  enum class Kind { kTensor, kNumbers, kNumber, kChoice, kDType, kText };

  std::string name;
  Kind kind = Kind::kTensor;
  // Whether it takes several tensors, or several lists of numbers.
  bool is_list = false;
  // The element type, if the field holds numbers.
  DType dtype = DType::kFloat;
  std::vector<std::string> choices = {};
  // The fields that lead from the request to this one, outermost first.
  std::vector<const google::protobuf::FieldDescriptor*> path = {};
};

struct OpSchema {
  // Both fail with an INVALID_ARGUMENT that lists the valid fields or names the type needed.
  absl::StatusOr<const OpField*> Find(std::string_view field) const;
  // The request refers to this object.
  absl::StatusOr<Request> Encode(const ByName<OpArgument>& arguments) const;
  absl::StatusOr<OpResult> Decode(const Reply& reply) const;

  std::string name;
  std::string path;
  const google::protobuf::Descriptor* response;
  std::vector<OpField> fields = {};
  // The names of the response's fields.
  std::vector<std::string> results = {};
};

// `step` is a Step, from a pool that is never destroyed.
std::vector<OpSchema> OpsOf(const google::protobuf::Descriptor& step);

std::span<const OpSchema> AllOps();
absl::StatusOr<const OpSchema*> FindOp(std::string_view name);

}  // namespace tensorops::client_internal
