#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/onnx/run_memory.h"
#include "core/runtime/context.h"
#include "tensorops/tensor.h"

namespace Ort {
struct Session;
}

namespace tensorops::onnx {

// An input or an output, as its model declares it.
struct Port {
  std::string name;
  // None unless it is a tensor of one of our dtypes.
  std::optional<DType> dtype = {};
  // A size of -1 takes any.
  std::optional<Shape> shape = {};
};

// The names of a run's inputs and outputs, in its caller's order. Each output must have a dtype.
struct Signature {
  std::vector<const char*> inputs;
  std::vector<const char*> outputs;
  // For each input, whether every piece of a split run gets all of it. Empty for none.
  std::vector<bool> shared = {};

  bool IsShared(size_t input) const { return input < shared.size() && shared[input]; }
};

// A session of ONNX Runtime, which runs on its callers' threads and has none of its own. A load or
// a run ends between two operators once its context is unwanted. Thread-safe.
class Model {
 public:
  // Does now what the first load would do for all, such as reading the processor's features.
  static void InitializeRuntime();

  // The runtime trusts the file: a damaged one can crash it, and external data makes it read other
  // files. INVALID_ARGUMENT if it refuses the file, and RESOURCE_EXHAUSTED if memory runs out.
  static absl::StatusOr<std::unique_ptr<Model>> Load(const OpContext& context,
                                                     std::string_view file);
  ~Model();

  // Without those that have a default.
  std::span<const Port> inputs() const { return inputs_; }
  std::span<const Port> outputs() const { return outputs_; }
  size_t file_bytes() const { return file_bytes_; }

  // On this thread. The outputs are charged to the context's budget, and all else to `memory`.
  // INVALID_ARGUMENT if the model refuses the inputs, or divides an integer by zero.
  absl::StatusOr<std::vector<Tensor>> Run(OpContext& context, RunMemory& memory,
                                          const Signature& signature,
                                          std::span<const Tensor> inputs) const;

 private:
  Model(Ort::Session session, size_t file_bytes);

  const std::unique_ptr<Ort::Session> session_;
  const size_t file_bytes_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
};

}  // namespace tensorops::onnx
