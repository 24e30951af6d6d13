#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/pipeline/pipeline.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {

// The fields of a step's request that tensors stand in for: its constant tensors, decoded once, and
// its bindings. The request's descriptor tells which those can be, so an op needs no list of them.
class StepFields {
 public:
  // INVALID_ARGUMENT for a field that cannot be bound, is both bound and constant, or has a gap
  // among its elements.
  static absl::StatusOr<StepFields> Read(const v1::Step& step,
                                         const google::protobuf::Message& request,
                                         wire::TensorDecoder& decoder);

  // The bindings of one field are together, in the order of its elements.
  std::span<const Pipeline::Binding> bindings() const { return bindings_; }

  bool IsBound(std::string_view field) const { return bound_.contains(field); }
  bool Has(std::string_view field) const { return IsBound(field) || constants_.contains(field); }
  // Empty unless the field is a constant tensor, or a list of them.
  std::span<const Tensor> Constant(std::string_view field) const;

  // Shows what is known of each of the field's tensors; of a long constant list, only of its start.
  void ForEachType(std::string_view field, const StepTypes& step,
                   absl::FunctionRef<void(const ValueSpec&)> visit) const;
  // What reading every constant once takes, and the most that the strings of one take on average.
  Work constant_work() const { return constant_work_; }
  double constant_string_bytes() const { return constant_string_bytes_; }

  // Joins the operands of each repeated field, for Supplied.
  void Gather(std::span<Tensors> operands) const;
  std::span<const Tensor> Supplied(std::string_view field, std::span<const Tensors> gathered) const;

 private:
  struct Range {
    size_t first;
    size_t count;
  };

  absl::Status ReadConstants(const google::protobuf::Message& request,
                             wire::TensorDecoder& decoder);
  absl::Status ReadBindings(const v1::Step& step, const google::protobuf::Message& request);

  std::map<std::string, Tensors, std::less<>> constants_;
  Work constant_work_;
  double constant_string_bytes_ = 0;
  std::map<std::string, Range, std::less<>> bound_;
  std::vector<Pipeline::Binding> bindings_;
};

}  // namespace tensorops::server
