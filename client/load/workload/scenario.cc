#include "client/load/workload/scenario.h"

#include <absl/strings/str_join.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <string_view>

#include "client/io/literal.h"
#include "client/io/text.h"
#include "client/load/workload/members.h"
#include "core/base/status.h"

namespace tensorops::load {
namespace {

using Kind = Literal::Kind;

constexpr int64_t kMaxRows = 1'000'000'000;
constexpr int64_t kMaxWidth = 1 << 16;
constexpr int64_t kMaxBagSize = 1 << 16;
constexpr int64_t kMaxBoundaries = 1'000'000;
// A double holds every whole number up to this one.
constexpr int64_t kMaxVersion = int64_t{1} << 53;
constexpr double kMaxZipf = 4;
constexpr size_t kMaxCalls = 100;

std::string DlrmJson() {
  std::vector<std::string> names(26);
  for (size_t i = 0; i < names.size(); ++i) names[i] = fmt::format("\"table{}\"", i);
  return fmt::format(R"({{"maps": {{{}: {{}}}}, "calls": [
      {{"op": "dlrm", "maps": [{}], "size": 256, "boundaries": 100, "zipf": 0.99}}]}})",
                     fmt::join(names, ": {}, "), fmt::join(names, ", "));
}

struct BuiltIn {
  std::string_view name;
  std::string json;
};
std::vector<BuiltIn> BuiltIns() {
  return {{"ranking", R"({"maps": {"items": {"rows": 100000, "width": 64}}, "calls": [
        {"op": "lookup", "weight": 50, "map": "items", "size": 128, "zipf": 0.99},
        {"op": "bucketize", "weight": 40, "size": 512, "boundaries": 100},
        {"op": "shuffle", "weight": 8, "size": 128},
        {"op": "insert", "weight": 2, "map": "items", "size": 16}]})"},
          {"bucketize", R"({"calls": [{"op": "bucketize", "size": 64, "boundaries": 10}]})"},
          {"shuffle", R"({"calls": [{"op": "shuffle", "size": 1024}]})"},
          {"dedup", R"({"calls": [{"op": "merge_dedup", "size": 1024},
                            {"op": "split_dedup", "size": 1024}]})"},
          {"lookup", R"({"maps": {"items": {"rows": 1000000, "width": 64}},
                   "calls": [{"op": "lookup", "map": "items", "size": 1024}]})"},
          {"pooled", R"({"maps": {"items": {"rows": 100000, "width": 64}}, "calls": [
        {"op": "lookup", "map": "items", "size": 256, "combiner": "sum", "zipf": 0.99}]})"},
          {"features", R"({"calls": [{"op": "hash", "size": 256}, {"op": "cross", "size": 256},
        {"op": "normalize", "size": 256}, {"op": "rescale", "size": 256},
        {"op": "encode", "size": 256}, {"op": "concat", "size": 256}, {"op": "cast", "size": 256}]})"},
          {"dlrm", DlrmJson()}};
}

struct NamedOp {
  std::string_view name;
  Op op;
};
constexpr NamedOp kOps[] = {
    {"bucketize", Op::kBucketize},    {"shuffle", Op::kShuffle}, {"merge_dedup", Op::kMergeDedup},
    {"split_dedup", Op::kSplitDedup}, {"hash", Op::kHash},       {"cross", Op::kCross},
    {"normalize", Op::kNormalize},    {"rescale", Op::kRescale}, {"encode", Op::kEncode},
    {"concat", Op::kConcat},          {"cast", Op::kCast},       {"lookup", Op::kLookup},
    {"insert", Op::kInsert},          {"dlrm", Op::kDlrm},       {"pipeline", Op::kPipeline}};

template <typename Items>
std::string NamesOf(const Items& items) {
  return absl::StrJoin(items, ", ",
                       [](std::string* text, const auto& item) { *text += item.name; });
}

absl::Status ReadMap(const Literal& object, MapPlan& map) {
  ASSIGN_OR_RETURN(Members members, Members::Of("it", object));
  map.name = object.name;
  RETURN_IF_ERROR(members.Read("existing", map.existing));
  RETURN_IF_ERROR(members.Read<int64_t>("rows", map.rows, 1, kMaxRows));
  if (map.existing) return members.RefuseOthers();
  RETURN_IF_ERROR(members.Read<int64_t>("width", map.width, 1, kMaxWidth));
  std::string encoding = "none";
  RETURN_IF_ERROR(members.Read("encoding", encoding));
  ASSIGN_OR_RETURN(map.encoding, cli::ParseEncoding("encoding", encoding));
  if (map.encoding == RowEncoding::kInt4 && map.width % 2 != 0) {
    return InvalidArgument("width is {}, but int4 needs an even one", map.width);
  }
  return members.RefuseOthers();
}

absl::Status UseMap(const std::string& name, const std::vector<MapPlan>& maps, CallPlan& call) {
  const auto map = FindNamed(maps, name);
  if (map == maps.end()) return InvalidArgument("there is no {} under \"maps\"", Quoted(name));
  if (map->existing && call.op == Op::kInsert) {
    return InvalidArgument("{} is an existing map, and those are only read", Quoted(name));
  }
  if (map->existing && call.op == Op::kDlrm) {
    return InvalidArgument("{} is an existing map, which needs the op \"pipeline\"", Quoted(name));
  }
  if (!map->existing && call.size * map->width > kMaxElements) {
    return InvalidArgument("{} rows of {} floats are over the limit of {} floats a call", call.size,
                           map->width, kMaxElements);
  }
  call.maps.push_back(static_cast<size_t>(map - maps.begin()));
  return absl::OkStatus();
}

absl::Status ReadMapUse(Members& members, const std::vector<MapPlan>& maps, CallPlan& call) {
  RETURN_IF_ERROR(members.Read("zipf", call.zipf, 0.0, kMaxZipf));
  std::string name;
  RETURN_IF_ERROR(members.Read("map", name));
  if (name.empty()) return InvalidArgument("it needs a \"map\", which names one under \"maps\"");
  return UseMap(name, maps, call);
}

absl::Status ReadPooling(Members& members, CallPlan& call) {
  std::string combiner = call.op == Op::kDlrm ? "sum" : "";
  RETURN_IF_ERROR(members.Read("combiner", combiner));
  if (combiner.empty()) {
    for (const std::string_view key : {"bag_size", "weighted", "arithmetic"}) {
      if (members.Find(key) != nullptr) {
        return InvalidArgument("\"{}\" needs a \"combiner\", such as sum", key);
      }
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(call.combiner, cli::ParseCombiner("combiner", combiner));
  RETURN_IF_ERROR(members.Read("weighted", call.weighted));
  std::string arithmetic = "default";
  RETURN_IF_ERROR(members.Read("arithmetic", arithmetic));
  ASSIGN_OR_RETURN(call.arithmetic, cli::ParseArithmetic("arithmetic", arithmetic));
  const bool as_pytorch = call.arithmetic == Arithmetic::kPyTorch;
  if (call.weighted && call.combiner == Combiner::kMax)
    return InvalidArgument("max takes no weights");
  if (as_pytorch &&
      (call.combiner == Combiner::kSqrtn || (call.weighted && call.combiner != Combiner::kSum))) {
    return InvalidArgument("the arithmetic pytorch has no sqrtn, and weights only for sum");
  }
  RETURN_IF_ERROR(members.Read<int64_t>("bag_size", call.bag_size, 1, kMaxBagSize));
  if (call.size * call.bag_size <= kMaxElements) return absl::OkStatus();
  return InvalidArgument("{} bags of {} keys are over the limit of {} keys a call", call.size,
                         call.bag_size, kMaxElements);
}

absl::Status ReadDlrm(Members& members, const std::vector<MapPlan>& maps, CallPlan& call) {
  RETURN_IF_ERROR(ReadPooling(members, call));
  RETURN_IF_ERROR(members.Read("zipf", call.zipf, 0.0, kMaxZipf));
  RETURN_IF_ERROR(members.Read<int64_t>("columns", call.columns, 1, kMaxWidth));
  RETURN_IF_ERROR(
      members.Read<int64_t>("boundaries", call.boundaries, 1, kMaxBoundaries / call.columns));
  const Literal* const names = members.Find("maps");
  if (names == nullptr || names->kind != Kind::kList || names->items.empty()) {
    return InvalidArgument("it needs \"maps\": a list of names from the scenario's \"maps\"");
  }
  int64_t elements = call.size * call.columns;
  for (const Literal& name : names->items) {
    if (name.kind != Kind::kString) return Mismatch("one of maps", name, "a name in quotes");
    RETURN_IF_ERROR(UseMap(name.text, maps, call));
    elements +=
        call.size * ((call.weighted ? 2 : 1) * call.bag_size + maps[call.maps.back()].width);
  }
  if (elements <= kMaxElements) return absl::OkStatus();
  return InvalidArgument("its {} keys and floats are over the limit of {} a call", elements,
                         kMaxElements);
}

absl::Status ReadInput(const Literal& object, const Scenario& scenario, InputPlan& input) {
  ASSIGN_OR_RETURN(Members members, Members::Of("it", object));
  if (const Literal* const value = members.Find("value")) {
    input.value = *value;
    return members.RefuseOthers();
  }
  RETURN_IF_ERROR(members.Read("file", input.file));
  if (!input.file.empty()) {
    input.file = std::filesystem::path(scenario.name).parent_path() / input.file;
    return members.RefuseOthers();
  }
  RETURN_IF_ERROR(members.Read<int64_t>("size", input.size, 1, kMaxElements));
  RETURN_IF_ERROR(members.Read<int64_t>("bag_size", input.bag_size, 1, kMaxBagSize));
  if (const Literal* const range = members.Find("range")) {
    input.range = *range;
  } else {
    RETURN_IF_ERROR(members.Read("map", input.map));
    RETURN_IF_ERROR(members.Read<int64_t>("rows", input.rows, 1, kMaxRows));
    RETURN_IF_ERROR(members.Read("zipf", input.zipf, 0.0, kMaxZipf));
  }
  return members.RefuseOthers();
}

absl::Status ReadPipelineUse(Members& members, const Scenario& scenario, CallPlan& call) {
  RETURN_IF_ERROR(members.Read("pipeline", call.pipeline));
  if (call.pipeline.empty()) {
    return InvalidArgument("it needs a \"pipeline\", which names one on the server");
  }
  RETURN_IF_ERROR(members.Read<int64_t>("bag_size", call.bag_size, 1, kMaxBagSize));
  RETURN_IF_ERROR(members.Read("zipf", call.zipf, 0.0, kMaxZipf));
  RETURN_IF_ERROR(members.Read<int64_t>("version", call.version, 1, kMaxVersion));
  bool changes = false;
  RETURN_IF_ERROR(members.Read("changes", changes));
  if (members.Has("changes")) call.changes = changes;
  const Literal* const inputs = members.Find("inputs");
  if (inputs == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(Members::Of("inputs", *inputs).status());
  for (const Literal& input : inputs->items) {
    RETURN_IF_ERROR(
        WithContext(fmt::format("inputs[{}]", Quoted(input.name)),
                    ReadInput(input, scenario, call.inputs[input.name] = call.DefaultInput())));
  }
  return absl::OkStatus();
}

absl::Status ReadOpKeys(Members& members, const Scenario& scenario, CallPlan& call) {
  switch (call.op) {
    case Op::kBucketize:
      return members.Read<int64_t>("boundaries", call.boundaries, 1, kMaxBoundaries);
    case Op::kEncode:
      RETURN_IF_ERROR(members.Read<int64_t>("num_tokens", call.num_tokens, 1, kMaxElements));
      if (call.size * call.num_tokens <= kMaxElements) return absl::OkStatus();
      return InvalidArgument("{} vectors of {} tokens are over the limit of {} floats a call",
                             call.size, call.num_tokens, kMaxElements);
    case Op::kLookup:
      RETURN_IF_ERROR(ReadMapUse(members, scenario.maps, call));
      return ReadPooling(members, call);
    case Op::kInsert:
      return ReadMapUse(members, scenario.maps, call);
    case Op::kDlrm:
      return ReadDlrm(members, scenario.maps, call);
    case Op::kPipeline:
      return ReadPipelineUse(members, scenario, call);
    default:
      return absl::OkStatus();
  }
}

absl::Status AddCall(const Literal& object, Scenario& scenario) {
  ASSIGN_OR_RETURN(Members members, Members::Of("it", object));
  CallPlan call;
  RETURN_IF_ERROR(members.Read("op", call.name));
  const NamedOp* const op = FindNamed(kOps, call.name);
  if (op == std::end(kOps)) {
    return InvalidArgument("op is {}, but needs one of {}",
                           call.name.empty() ? "missing" : Quoted(call.name), NamesOf(kOps));
  }
  call.op = op->op;
  RETURN_IF_ERROR(members.Read("name", call.name));
  RETURN_IF_ERROR(members.Read("weight", call.weight, 1e-6, 1e6));
  RETURN_IF_ERROR(members.Read<int64_t>("size", call.size, 1, kMaxElements));
  RETURN_IF_ERROR(ReadOpKeys(members, scenario, call));
  RETURN_IF_ERROR(members.RefuseOthers());
  if (FindNamed(scenario.calls, call.name) != scenario.calls.end()) {
    return InvalidArgument("an earlier call is also named {}; give this one another \"name\"",
                           Quoted(call.name));
  }
  scenario.calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::Status CheckMapsAreUsed(const Scenario& scenario) {
  for (size_t i = 0; i < scenario.maps.size(); ++i) {
    if (std::none_of(scenario.calls.begin(), scenario.calls.end(), [&](const CallPlan& call) {
          return std::count(call.maps.begin(), call.maps.end(), i) != 0;
        })) {
      return InvalidArgument("no call uses the map {}", Quoted(scenario.maps[i].name));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadInto(cli::Input& input, Scenario& scenario) {
  ASSIGN_OR_RETURN(const Literal root, cli::ParseJson(input));
  ASSIGN_OR_RETURN(Members members, Members::Of("the scenario", root));
  const Literal* const maps = members.Find("maps");
  const Literal* const calls = members.Find("calls");
  RETURN_IF_ERROR(members.RefuseOthers());
  if (maps != nullptr) {
    RETURN_IF_ERROR(Members::Of("maps", *maps).status());
    for (const Literal& map : maps->items) {
      RETURN_IF_ERROR(WithContext(fmt::format("maps[{}]", Quoted(map.name)),
                                  ReadMap(map, scenario.maps.emplace_back())));
    }
  }
  if (calls == nullptr || calls->kind != Kind::kList || calls->items.empty() ||
      calls->items.size() > kMaxCalls) {
    return InvalidArgument("it needs \"calls\": a list of 1 to {} objects, such as {}", kMaxCalls,
                           R"([{"op": "bucketize"}])");
  }
  for (size_t i = 0; i < calls->items.size(); ++i) {
    RETURN_IF_ERROR(WithContext(fmt::format("calls[{}]", i), AddCall(calls->items[i], scenario)));
  }
  return CheckMapsAreUsed(scenario);
}

}  // namespace

absl::StatusOr<Scenario> ReadScenario(cli::Input& input) {
  Scenario scenario{.name = input.name()};
  RETURN_IF_ERROR(WithContext(input.name(), ReadInto(input, scenario)));
  return scenario;
}

absl::StatusOr<Scenario> FindScenario(const std::string& name_or_path) {
  const std::vector<BuiltIn> built_ins = BuiltIns();
  const auto built_in = FindNamed(built_ins, name_or_path);
  absl::StatusOr<cli::Input> input = built_in == built_ins.end()
                                         ? cli::Input::Open(name_or_path)
                                         : cli::Input::FromBytes(name_or_path, built_in->json);
  if (!input.ok()) {
    return InvalidArgument("{}; the built-in scenarios are {}", MessageOf(input.status()),
                           BuiltInScenarioNames());
  }
  return ReadScenario(*input);
}

Scenario PipelineScenario(const std::string& pipeline) {
  return {.name = pipeline,
          .calls = {{.name = "pipeline", .op = Op::kPipeline, .pipeline = pipeline}}};
}

std::string BuiltInScenarioNames() { return NamesOf(BuiltIns()); }

}  // namespace tensorops::load
