#include <algorithm>
#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

absl::StatusOr<TensorSpec> ParseSpec(const Parameter& type) {
  ASSIGN_OR_RETURN(const TypeChoice choice, ChooseType(type));
  if (!choice.dtype) return InvalidArgument("a typed map needs {} too", type.name);
  return TensorSpec{*choice.dtype, choice.shape.value_or(Shape())};
}

struct Create {
  Command command;
  const Parameter& name = command.Argument("NAME", "The new map");
  const Parameter& key_type = command.Option("--key-type TYPE", "Such as int64 or string");
  const Parameter& value_type = command.Option("--value-type TYPE", "Such as 'float32[64]'");
  MapOptionFlags option_flags{command};

  absl::Status Run(const Client& client) const {
    std::optional<MapSpec> spec;
    if (key_type.given || value_type.given) {
      ASSIGN_OR_RETURN(const TensorSpec key, ParseSpec(key_type));
      ASSIGN_OR_RETURN(const TensorSpec value, ParseSpec(value_type));
      spec = {key, value};
    }
    ASSIGN_OR_RETURN(const ChosenOptions options, option_flags.Parse());
    ASSIGN_OR_RETURN(const MapInfo map,
                     Make(client, spec, options.Over({}), options.position.value_or(0)));
    return Print("Created " + Synopsis(map));
  }

  absl::StatusOr<MapInfo> Make(const Client& client, const std::optional<MapSpec>& spec,
                               const MapOptions& options, uint64_t position) const {
    if (position == 0) return client.EmptyTensorMap(name.text, spec, options);
    // Only an import can start at a position.
    ASSIGN_OR_RETURN(
        ImportStream empty,
        client.ImportMap(
            {.map_name = name.text, .spec = spec, .options = options, .position = position}));
    return empty.Commit();
  }
};

struct Get {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const MapInfo map, client.GetMap(name.text));
    return report.Print(map);
  }
};

struct List {
  Command command;
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::vector<MapInfo> maps, client.ListMaps());
    return report.Print(maps);
  }
};

struct Copy {
  Command command;
  const Parameter& source = command.Argument("SOURCE", "The map to copy");
  const Parameter& target = command.Argument("TARGET", "A name that is not in use");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const MapInfo map, client.CopyMap(source.text, target.text));
    return Print("Created " + Synopsis(map));
  }
};

struct Swap {
  Command command;
  const Parameter& names =
      command.Arguments("NAMES", "Pairs of names; if the second is not in use, this renames");
  const Parameter& expect_id =
      command.Option("--expect-id IDS", "Fail unless each pair's first map has its id here");
  const Parameter& allow_spec_change =
      command.Flag("--allow-spec-change", "Let a name come to hold other types");

  absl::Status Run(const Client& client) const {
    if (names.texts.size() % 2 != 0) {
      return InvalidArgument("NAMES needs pairs, but {} is left over", Quoted(names.texts.back()));
    }
    std::vector<SwapPair> pairs(names.texts.size() / 2);
    ASSIGN_OR_RETURN(const std::vector<uint64_t> ids, ParseNumbers<uint64_t>(expect_id));
    // An expected id of zero would mean any map.
    if (expect_id.given && (ids.size() != pairs.size() || std::count(ids.begin(), ids.end(), 0))) {
      return InvalidArgument("--expect-id needs one id above zero for each pair");
    }
    for (size_t i = 0; i < pairs.size(); ++i) {
      pairs[i] = {names.texts[2 * i], names.texts[2 * i + 1], ids.empty() ? 0 : ids[i]};
    }
    return client.SwapMaps(pairs, {.allow_spec_change = allow_spec_change.given});
  }
};

struct Delete {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  const Parameter& expect_id = command.Option("--expect-id ID", "Fail unless it has this id");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const uint64_t id, ParsePositive<uint64_t>(expect_id));
    return client.DeleteMap(name.text, id);
  }
};

}  // namespace

void AddMapCommands(const Command& map) {
  map.Add<Create>("create",
                  {"Make an empty map, which is untyped unless both types are given",
                   "tensorops map create items --key-type int64 --value-type 'float32[2]'\n"
                   "tensorops map create scratch"});
  map.Add<List>("list", {"Describe every map", "tensorops map list"});
  map.Add<Get>("get", {"Describe one map", "tensorops map get items --format json"});
  map.Add<Copy>("copy", {"Make an independent copy", "tensorops map copy items items.old"});
  map.Add<Swap>("swap", {"Exchange the names of pairs of maps, all in one step",
                         "tensorops map swap items.next items\n"
                         "tensorops map swap items.next items users.next users"});
  map.Add<Delete>("delete", {"Delete a map and its entries", "tensorops map delete items.old"});
}

}  // namespace tensorops::cli
