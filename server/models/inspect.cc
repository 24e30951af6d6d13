#include "server/models/inspect.h"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "outline.pb.h"

namespace tensorops::server {
namespace {

namespace outline = onnx_outline;

constexpr std::array<std::string_view, 3> kStandardDomains = {"", "ai.onnx", "ai.onnx.ml"};
// Under these the runtime would run a kernel of its own in place of the model's function.
constexpr std::array<std::string_view, 4> kRuntimeDomainPrefixes = {"ai.onnx.", "com.microsoft",
                                                                    "com.ms.", "org.pytorch.aten"};
// The runtime's kernels for these use an input as an index without checking it.
constexpr std::array<std::string_view, 3> kUncheckedOperators = {"MaxRoiPool", "MaxUnpool",
                                                                 "RoiAlign"};

constexpr std::array<std::string_view, 3> kTreeTargetAttributes = {"class_ids", "leaf_targetids",
                                                                   "target_ids"};
constexpr std::array<std::string_view, 3> kLoopOperators = {"Loop", "Scan", "SequenceMap"};

// By domain and name.
using FunctionNames = std::set<std::pair<std::string_view, std::string_view>>;

absl::Status InspectTensor(const outline::Tensor& tensor) {
  const auto is_elsewhere = [](int64_t location) { return location != 0; };
  if (tensor.external_data().empty() &&
      std::ranges::none_of(tensor.data_location(), is_elsewhere)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "tensor {} has external data, but the server reads no other file; save the model as one file",
      Quoted(tensor.name()));
}

// Only an operator, or the copying of a constant, lets the runtime notice that it should stop.
bool OnlyPassesInputsOn(const outline::Graph& body) {
  std::set<std::string_view> inputs;
  for (const outline::Value& input : body.input()) inputs.insert(input.name());
  return std::ranges::all_of(
      body.output(), [&](const outline::Value& output) { return inputs.contains(output.name()); });
}

absl::Status InspectAttribute(const outline::Attribute& attribute) {
  const bool is_indirect = !attribute.ref_attr_name().empty();
  if (attribute.name() == "locale" &&
      (is_indirect || attribute.s().find('/') != std::string::npos)) {
    return InvalidArgument("the locale {} could name a file, but the server reads no other file",
                           Quoted(is_indirect ? attribute.ref_attr_name() : attribute.s()));
  }
  return absl::OkStatus();
}

// The runtime indexes with a tree's features and targets unchecked, and a trial does not reach
// every node of a tree.
absl::Status InspectTrees(const outline::Node& node) {
  int64_t targets = std::numeric_limits<int32_t>::max();
  for (const outline::Attribute& attribute : node.attribute()) {
    if (!attribute.ref_attr_name().empty()) {
      return InvalidArgument("a tree ensemble takes {} from a function's caller, but needs its own",
                             Quoted(attribute.name()));
    }
    const int64_t labels = std::max(attribute.ints_size(), attribute.strings_size());
    if (attribute.name() == "n_targets") targets = std::min(targets, attribute.i());
    if (attribute.name().starts_with("classlabels_") && labels != 0) {
      targets = std::min(targets, labels);
    }
  }
  for (const outline::Attribute& attribute : node.attribute()) {
    const bool is_target = std::ranges::count(kTreeTargetAttributes, attribute.name()) != 0;
    if (!is_target && attribute.name() != "nodes_featureids") continue;
    const int64_t end = is_target ? targets : std::numeric_limits<int32_t>::max();
    for (const int64_t index : attribute.ints()) {
      if (index >= 0 && index < end) continue;
      return InvalidArgument("a tree ensemble's {} has {}, but needs to be from 0 and below {}",
                             attribute.name(), index, end);
    }
  }
  return absl::OkStatus();
}

absl::Status InspectNode(const outline::Node& node, const FunctionNames& functions) {
  if (std::ranges::count(kStandardDomains, node.domain()) == 0) {
    const auto is_prefix = [&](std::string_view prefix) {
      return node.domain().starts_with(prefix);
    };
    if (functions.contains({node.domain(), node.op_type()}) &&
        std::ranges::none_of(kRuntimeDomainPrefixes, is_prefix)) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "{} of the domain {} is a custom operator; only those of ai.onnx and ai.onnx.ml, and the "
        "model's own functions, can be run",
        Quoted(node.op_type()), Quoted(node.domain()));
  }
  if (std::ranges::count(kUncheckedOperators, node.op_type()) != 0) {
    return InvalidArgument("the operator {} is not run, because bad inputs could crash it",
                           Quoted(node.op_type()));
  }
  if (node.op_type().starts_with("TreeEnsemble")) return InspectTrees(node);
  for (const outline::Attribute& attribute : node.attribute()) {
    RETURN_IF_ERROR(InspectAttribute(attribute));
    if (node.op_type() == "Pad" && attribute.name() == "mode" && attribute.s() != "constant") {
      return InvalidArgument(
          "Pad is run only in the mode constant, because long pads crash others");
    }
    if (node.op_type() == "Loop" && attribute.name() == "body" &&
        OnlyPassesInputsOn(attribute.g())) {
      return InvalidArgument(
          "a Loop has no body that computes anything, so it could not be stopped");
    }
  }
  return absl::OkStatus();
}

// Dropout's third input turns its training on.
bool DrawsRandomNumbers(const outline::Node& node) {
  const std::string& type = node.op_type();
  return type.starts_with("Random") || type == "Bernoulli" || type == "Multinomial" ||
         (type == "Dropout" && node.input_size() > 2);
}

// Visits every message of the outline, wherever it is nested. The parser has limited the depth.
absl::Status InspectAll(const google::protobuf::Message& message, const FunctionNames& functions,
                        ModelTraits& traits) {
  if (message.GetDescriptor() == outline::Tensor::descriptor()) {
    return InspectTensor(static_cast<const outline::Tensor&>(message));
  }
  if (message.GetDescriptor() == outline::Node::descriptor()) {
    const auto& node = static_cast<const outline::Node&>(message);
    RETURN_IF_ERROR(InspectNode(node, functions));
    traits.has_loops |= std::ranges::count(kLoopOperators, node.op_type()) != 0;
    traits.draws_random_numbers |= DrawsRandomNumbers(node);
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* const field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      RETURN_IF_ERROR(InspectAll(reflection.GetMessage(message, field), functions, traits));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      RETURN_IF_ERROR(
          InspectAll(reflection.GetRepeatedMessage(message, field, i), functions, traits));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelTraits> InspectModel(std::string_view file) {
  if (file.size() >= 8 && file.substr(4, 4) == "ORTM") {
    return InvalidArgument("it is in ORT format; give the ONNX file that it was made from");
  }
  outline::Model model;
  if (!model.ParseFromArray(file.data(), static_cast<int>(file.size())) || !model.has_graph()) {
    return InvalidArgument("it is not an ONNX file, or is cut short or damaged");
  }
  for (const outline::Property& property : model.metadata_props()) {
    if (property.key() != "ort_config") continue;
    return InvalidArgument("its metadata has ort_config, whose session options can name files");
  }
  FunctionNames functions;
  for (const outline::Function& function : model.functions()) {
    functions.emplace(function.domain(), function.name());
  }
  ModelTraits traits;
  RETURN_IF_ERROR(InspectAll(model, functions, traits));
  return traits;
}

}  // namespace tensorops::server
