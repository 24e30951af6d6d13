#include "client/load/scenario.h"

#include <absl/strings/numbers.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <type_traits>

#include "client/cli/io/json.h"
#include "core/base/status.h"

namespace tensorops::load {
namespace {

using cli::Literal;
using Kind = Literal::Kind;

constexpr int64_t kMaxRows = 1'000'000'000;
constexpr int64_t kMaxWidth = 1 << 16;
// In one tensor of a request or a reply.
constexpr int64_t kMaxElements = 1 << 24;
constexpr size_t kMaxCalls = 100;

struct BuiltIn {
  std::string_view name;
  std::string_view json;
};
constexpr BuiltIn kBuiltIns[] = {
    {"ranking", R"({"maps": {"items": {"rows": 100000, "width": 64}}, "calls": [
        {"op": "lookup", "weight": 50, "map": "items", "size": 128, "zipf": 0.99},
        {"op": "bucketize", "weight": 40, "size": 512, "boundaries": 100},
        {"op": "shuffle", "weight": 8, "size": 128},
        {"op": "insert", "weight": 2, "map": "items", "size": 16}]})"},
    {"bucketize", R"({"calls": [{"op": "bucketize", "size": 64, "boundaries": 10}]})"},
    {"shuffle", R"({"calls": [{"op": "shuffle", "size": 1024}]})"},
    {"dedup", R"({"calls": [{"op": "merge_dedup", "size": 1024},
                            {"op": "split_dedup", "size": 1024}]})"},
    {"lookup", R"({"maps": {"items": {"rows": 1000000, "width": 64}},
                   "calls": [{"op": "lookup", "map": "items", "size": 1024}]})"}};

struct NamedOp {
  std::string_view name;
  Op op;
};
constexpr NamedOp kOps[] = {{"bucketize", Op::kBucketize},    {"shuffle", Op::kShuffle},
                            {"merge_dedup", Op::kMergeDedup}, {"split_dedup", Op::kSplitDedup},
                            {"lookup", Op::kLookup},          {"insert", Op::kInsert}};

template <typename Items>
auto FindNamed(const Items& items, std::string_view name) {
  return std::find_if(std::begin(items), std::end(items),
                      [&](const auto& item) { return item.name == name; });
}

template <typename Items>
std::string NamesOf(const Items& items) {
  std::string names;
  for (const auto& item : items) names += (names.empty() ? "" : ", ") + std::string(item.name);
  return names;
}

absl::Status Mismatch(std::string_view place, const Literal& value, std::string_view needed) {
  std::string found = value.kind == Kind::kWord ? value.text : Quoted(value.text);
  if (value.kind == Kind::kNull) found = "null";
  if (value.kind == Kind::kList) found = "a list";
  if (value.kind == Kind::kObject) found = "an object";
  return InvalidArgument("{} is {}, but needs {}", place, found, needed);
}

// The members of one object. A target is left alone if its key is absent.
class Members {
 public:
  static absl::StatusOr<Members> Of(std::string_view what, const Literal& object) {
    if (object.kind != Kind::kObject) return Mismatch(what, object, "an object");
    std::set<std::string_view> seen;
    for (const Literal& member : object.items) {
      if (!seen.insert(member.name).second) {
        return InvalidArgument("{} has {} twice", what, Quoted(member.name));
      }
    }
    return Members(object);
  }

  // Null if it is absent.
  const Literal* Find(std::string_view key) {
    known_.push_back(key);
    const auto member = FindNamed(object_.items, key);
    return member == object_.items.end() ? nullptr : &*member;
  }

  template <typename T>
  absl::Status Read(std::string_view key, T& target, T least, T most) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    constexpr bool kWhole = std::is_integral_v<T>;
    double number = 0;
    if (value->kind != Kind::kWord || !absl::SimpleAtod(value->text, &number) ||
        !(number >= static_cast<double>(least) && number <= static_cast<double>(most)) ||
        (kWhole && number != std::floor(number))) {
      return Mismatch(key, *value,
                      fmt::format("a {}number from {} to {}", kWhole ? "whole " : "", least, most));
    }
    target = static_cast<T>(number);
    return absl::OkStatus();
  }

  absl::Status Read(std::string_view key, std::string& target) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    if (value->kind != Kind::kString || value->text.empty()) {
      return Mismatch(key, *value, "a name in quotes");
    }
    target = value->text;
    return absl::OkStatus();
  }

  absl::Status Read(std::string_view key, bool& target) {
    const Literal* const value = Find(key);
    if (value == nullptr) return absl::OkStatus();
    if (value->kind != Kind::kWord || (value->text != "true" && value->text != "false")) {
      return Mismatch(key, *value, "true or false");
    }
    target = value->text == "true";
    return absl::OkStatus();
  }

  // A misspelt key would otherwise run a different test from the one that was meant.
  absl::Status RefuseOthers() const {
    for (const Literal& member : object_.items) {
      if (std::find(known_.begin(), known_.end(), member.name) == known_.end()) {
        return InvalidArgument("{} is not a key here; the keys are {}", Quoted(member.name),
                               fmt::join(known_, ", "));
      }
    }
    return absl::OkStatus();
  }

 private:
  explicit Members(const Literal& object) : object_(object) {}

  const Literal& object_;
  std::vector<std::string_view> known_;
};

absl::Status ReadMap(const Literal& object, MapPlan& map) {
  ASSIGN_OR_RETURN(Members members, Members::Of("it", object));
  map.name = object.name;
  RETURN_IF_ERROR(members.Read("existing", map.existing));
  RETURN_IF_ERROR(members.Read<int64_t>("rows", map.rows, 1, kMaxRows));
  if (!map.existing) RETURN_IF_ERROR(members.Read<int64_t>("width", map.width, 1, kMaxWidth));
  return members.RefuseOthers();
}

absl::Status ReadMapUse(Members& members, const std::vector<MapPlan>& maps, CallPlan& call) {
  RETURN_IF_ERROR(members.Read("zipf", call.zipf, 0.0, 4.0));
  std::string name;
  RETURN_IF_ERROR(members.Read("map", name));
  const auto map = FindNamed(maps, name);
  if (name.empty()) return InvalidArgument("it needs a \"map\", which names one under \"maps\"");
  if (map == maps.end()) return InvalidArgument("there is no {} under \"maps\"", Quoted(name));
  if (map->existing && call.op == Op::kInsert) {
    return InvalidArgument("{} is an existing map, and those are only read", Quoted(name));
  }
  if (!map->existing && call.size * map->width > kMaxElements) {
    return InvalidArgument("{} rows of {} floats are over the limit of {} floats a call", call.size,
                           map->width, kMaxElements);
  }
  call.map = static_cast<size_t>(map - maps.begin());
  return absl::OkStatus();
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
  if (call.op == Op::kBucketize) {
    RETURN_IF_ERROR(members.Read<int64_t>("boundaries", call.boundaries, 1, 1'000'000));
  }
  if (call.uses_map()) RETURN_IF_ERROR(ReadMapUse(members, scenario.maps, call));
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
    if (std::none_of(scenario.calls.begin(), scenario.calls.end(),
                     [&](const CallPlan& call) { return call.uses_map() && call.map == i; })) {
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
  const BuiltIn* const built_in = FindNamed(kBuiltIns, name_or_path);
  absl::StatusOr<cli::Input> input = built_in == std::end(kBuiltIns)
                                         ? cli::Input::Open(name_or_path)
                                         : cli::Input::FromBytes(name_or_path, built_in->json);
  if (!input.ok()) {
    return InvalidArgument("{}; the built-in scenarios are {}", MessageOf(input.status()),
                           BuiltInScenarioNames());
  }
  return ReadScenario(*input);
}

std::string BuiltInScenarioNames() { return NamesOf(kBuiltIns); }

}  // namespace tensorops::load
