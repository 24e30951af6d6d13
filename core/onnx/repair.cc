// A kernel of ours cannot be registered under a standard operator's name for one type: it would
// replace the operator for all types. So nodes are renamed. A file does not say what types a node
// has, but the runtime infers them, and shows them to a probe that is put beside the node.
#include "core/onnx/repair.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/onnx/environment.h"
#include "core/onnx/int64_kernels.h"
#include "outline.pb.h"

namespace tensorops::onnx {
namespace {

namespace outline = onnx_outline;
using Nodes = google::protobuf::RepeatedPtrField<outline::Node>;

constexpr auto kInt64Element = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr int kIntegerAttribute = 2;
// Inference needs the values only of small constants, such as shapes.
constexpr size_t kMostProbedTensorBytes = 4096;
// Past the size of any matrix, and too small for Trilu to overflow when it adds a row's index.
constexpr int64_t kFarthestDiagonal = int64_t{1} << 62;

// Adds nodes in front of one node of a model.
class NodeWriter {
 public:
  NodeWriter(Nodes& nodes, int64_t number) : nodes_(nodes), number_(number) {}

  // Tells the node from all others of the model, and is the same in a copy of the model.
  int64_t number() const { return number_; }

  // Gives the name of the new node's output. `attribute` may be empty.
  std::string Add(const char* op_type, std::initializer_list<std::string> inputs,
                  std::string_view attribute = {}, int64_t value = 0, const char* domain = "") {
    outline::Node& node = *nodes_.Add();
    node.set_op_type(op_type);
    node.set_domain(domain);
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    node.add_output(absl::StrCat("tensorops/repair/", number_, "/", nodes_.size()));
    if (!attribute.empty()) {
      outline::Attribute& added = *node.add_attribute();
      added.set_name(std::string(attribute));
      added.set_type(kIntegerAttribute);
      added.set_i(value);
    }
    return node.output(0);
  }

 private:
  Nodes& nodes_;
  const int64_t number_;
};

using NodeEdit = absl::FunctionRef<void(outline::Node&, NodeWriter&)>;

void EditNodes(Nodes& nodes, int64_t& count, NodeEdit edit);

// The parser has limited the depth.
void EditSubgraph(outline::Attribute& attribute, int64_t& count, NodeEdit edit) {
  if (attribute.has_g()) EditNodes(*attribute.mutable_g()->mutable_node(), count, edit);
}

void EditNodes(Nodes& nodes, int64_t& count, NodeEdit edit) {
  Nodes edited;
  for (outline::Node& node : nodes) {
    for (outline::Attribute& each : *node.mutable_attribute()) EditSubgraph(each, count, edit);
    NodeWriter writer(edited, count++);
    if (node.domain().empty() || node.domain() == "ai.onnx") edit(node, writer);
    *edited.Add() = std::move(node);
  }
  nodes.Swap(&edited);
}

// Calls `edit` for each node of a standard operator, in subgraphs and functions too.
void EditModel(outline::Model& model, NodeEdit edit) {
  int64_t count = 0;
  EditNodes(*model.mutable_graph()->mutable_node(), count, edit);
  for (outline::Function& function : *model.mutable_functions()) {
    EditNodes(*function.mutable_node(), count, edit);
    for (auto& each : *function.mutable_attribute_proto()) EditSubgraph(each, count, edit);
  }
}

void ImportOwnDomain(outline::Model& model) {
  outline::OperatorSet& own = *model.add_opset_import();
  own.set_domain(kOwnDomain);
  own.set_version(1);
  for (outline::Function& function : *model.mutable_functions()) *function.add_opset_import() = own;
}

bool IsWrongForSomeType(const outline::Node& node) {
  if (node.input().empty()) return false;
  if (node.op_type() == "Mod") {
    return std::ranges::any_of(node.attribute(), [](const outline::Attribute& fmod) {
      return fmod.i() != 0 || !fmod.ref_attr_name().empty();
    });
  }
  return node.op_type() == "Shrink" || std::ranges::count(kInt64Operators, node.op_type()) != 0;
}

enum class Repair { kNone, kInt64Kernel, kUnsignedMod, kRefuse };

Repair ChooseRepair(std::string_view op_type, ONNXTensorElementDataType type,
                    ONNXTensorElementDataType exponent) {
  if (type != kInt64Element && type != ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64) return Repair::kNone;
  if (op_type == "Shrink") return Repair::kRefuse;
  if (type != kInt64Element) return op_type == "Mod" ? Repair::kUnsignedMod : Repair::kNone;
  const bool is_whole =
      exponent == kInt64Element || exponent == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
  return is_whole ? Repair::kInt64Kernel : Repair::kNone;
}

// By a node's number: the types of its first input and of its exponent, or twice the former. A
// function's node has a pair for each way in which the function is called.
using ProbedTypes =
    std::map<int64_t, std::set<std::pair<ONNXTensorElementDataType, ONNXTensorElementDataType>>>;

// A model with probes is only loaded, and never run.
struct ProbeKernel {
  void Compute(OrtKernelContext*) const {}
};

class ProbeOperator : public Ort::CustomOpBase<ProbeOperator, ProbeKernel> {
 public:
  explicit ProbeOperator(ProbedTypes& types) : types_(types) {}

  const char* GetName() const { return "Probe"; }
  size_t GetInputTypeCount() const { return 2; }
  size_t GetOutputTypeCount() const { return 1; }
  auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL; }
  void* CreateKernel(const OrtApi&, const OrtKernelInfo* raw_info) const {
    const Ort::ConstKernelInfo info(raw_info);
    const auto type = [&](size_t input) {
      return info.GetInputTypeInfo(input).GetTensorTypeAndShapeInfo().GetElementType();
    };
    types_[info.GetAttribute<int64_t>("node")].emplace(type(0), type(1));
    return new ProbeKernel;
  }

 private:
  ProbedTypes& types_;
};

// A copy in which large weights are inputs, so that it is quick to load. Leaves `model` as it was.
outline::Model WithoutWeights(outline::Model& model) {
  google::protobuf::RepeatedPtrField<outline::Tensor> weights;
  weights.Swap(model.mutable_graph()->mutable_initializer());
  outline::Model copy = model;
  weights.Swap(model.mutable_graph()->mutable_initializer());

  std::set<std::string_view> inputs;
  for (const outline::Value& input : model.graph().input()) inputs.insert(input.name());
  for (const outline::Tensor& tensor : model.graph().initializer()) {
    if (tensor.ByteSizeLong() <= kMostProbedTensorBytes) {
      *copy.mutable_graph()->add_initializer() = tensor;
    } else if (inputs.insert(tensor.name()).second) {
      outline::Value& input = *copy.mutable_graph()->add_input();
      input.set_name(tensor.name());
      outline::TensorType& type = *input.mutable_type()->mutable_tensor_type();
      type.set_elem_type(tensor.data_type());
      for (const int64_t size : tensor.dims()) type.mutable_shape()->add_dim()->set_dim_value(size);
    }
  }
  return copy;
}

// This load also checks the nodes that will be replaced against their standard operators.
ProbedTypes ProbeTypes(outline::Model model, const Ort::SessionOptions& model_options) {
  EditModel(model, [](const outline::Node& node, NodeWriter& writer) {
    if (!IsWrongForSomeType(node)) return;
    const int exponent = node.op_type() == "Pow" ? node.input_size() - 1 : 0;
    writer.Add("Probe", {node.input(0), node.input(exponent)}, "node", writer.number(), kOwnDomain);
  });
  ImportOwnDomain(model);
  const std::string file = model.SerializeAsString();

  ProbedTypes types;
  const ProbeOperator probe(types);
  Ort::CustomOpDomain domain(kOwnDomain);
  domain.Add(&probe);
  Ort::SessionOptions options = model_options.Clone();
  options.SetGraphOptimizationLevel(ORT_DISABLE_ALL).Add(domain);
  const Ort::Session session(Environment(), file.data(), file.size(), options);
  return types;
}

// False if the node is right as it is.
bool RepairIntegers(outline::Node& node, NodeWriter& writer, const ProbedTypes& types) {
  const auto probed = types.find(writer.number());
  if (probed == types.end()) return false;
  std::set<Repair> repairs;
  for (const auto& [type, exponent] : probed->second) {
    repairs.insert(ChooseRepair(node.op_type(), type, exponent));
  }
  if (repairs.contains(Repair::kRefuse)) {
    throw std::invalid_argument(
        "Shrink would round 64-bit integers to float; write it with Less, Greater and Where");
  }
  if (repairs.size() > 1) {
    throw std::invalid_argument(
        node.op_type() +
        " is in a function that is called both with 64-bit integers and with another type; "
        "inline the model's functions, as onnx.inliner.inline_local_functions does");
  }
  // Without negative numbers, the remainders with and without fmod are equal.
  if (repairs.contains(Repair::kUnsignedMod)) node.clear_attribute();
  if (repairs.contains(Repair::kInt64Kernel)) {
    if (node.op_type() == "Pow") {
      node.set_input(1, writer.Add("Cast", {node.input(1)}, "to", kInt64Element));
    }
    node.set_op_type(std::string(kInt64Prefix) + node.op_type());
    node.set_domain(kOwnDomain);
  }
  return !repairs.contains(Repair::kNone);
}

// Trilu adds `k` to indices unchecked. These are standard operators, so that the runtime still
// computes a constant mask once, as it loads. False if the node has no `k`.
bool LimitDiagonal(outline::Node& node, NodeWriter& writer) {
  if (node.op_type() != "Trilu" || node.input_size() < 2 || node.input(1).empty()) return false;
  for (const int64_t limit : {-kFarthestDiagonal, kFarthestDiagonal}) {
    const std::string bound = writer.Add("Constant", {}, "value_int", limit);
    const std::string is_past = writer.Add(limit < 0 ? "Less" : "Greater", {node.input(1), bound});
    node.set_input(1, writer.Add("Where", {is_past, bound, node.input(1)}));
  }
  return true;
}

// How many of the node's first inputs crash or hang its kernel if they have no elements. Conv needs
// weights without elements for that, and a check would cost it the fusions that rest on its shapes.
int InputsThatNeedElements(const outline::Node& node, const std::set<std::string>& constants) {
  constexpr std::array<std::string_view, 4> kByFirstInput = {"GRU", "InstanceNormalization", "LSTM",
                                                             "RNN"};
  if (node.op_type() == "Einsum") return node.input_size();
  if (node.op_type() == "Conv" && node.input_size() > 1)
    return constants.contains(node.input(1)) ? 0 : 2;
  return std::ranges::count(kByFirstInput, node.op_type()) != 0 ? std::min(node.input_size(), 1)
                                                                : 0;
}

// False if `count` is zero.
bool RefuseEmptyInputs(outline::Node& node, NodeWriter& writer, int count) {
  for (int i = 0; i < count; ++i) {
    const std::string shape = writer.Add("Shape", {node.input(i)});
    const std::string checked = writer.Add(kNonEmptyShape, {shape}, {}, 0, kOwnDomain);
    node.set_input(i, writer.Add("Reshape", {node.input(i), checked}));
  }
  return count != 0;
}

}  // namespace

std::optional<std::string> RepairModel(std::string_view file, Ort::SessionOptions& options) {
  outline::Model model;
  if (!model.ParseFromArray(file.data(), static_cast<int>(file.size()))) {
    throw std::invalid_argument("it is not an ONNX file");
  }
  bool needs_types = false;
  EditModel(model, [&](const outline::Node& node, NodeWriter&) {
    needs_types |= IsWrongForSomeType(node);
  });
  const ProbedTypes types =
      needs_types ? ProbeTypes(WithoutWeights(model), options) : ProbedTypes();
  std::set<std::string> constants;
  for (const outline::Tensor& tensor : model.graph().initializer()) constants.insert(tensor.name());
  bool is_changed = false;
  EditModel(model, [&](outline::Node& node, NodeWriter& writer) {
    is_changed |= RepairIntegers(node, writer, types) || LimitDiagonal(node, writer) ||
                  RefuseEmptyInputs(node, writer, InputsThatNeedElements(node, constants));
  });
  if (!is_changed) return std::nullopt;
  ImportOwnDomain(model);
  options.Add(Int64Kernels());
  return model.SerializeAsString();
}

}  // namespace tensorops::onnx
