#include <absl/time/clock.h>

#include <algorithm>
#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/formats/files.h"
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

  absl::Status Run(const Client& client) const {
    std::optional<MapSpec> spec;
    if (key_type.given || value_type.given) {
      ASSIGN_OR_RETURN(const TensorSpec key, ParseSpec(key_type));
      ASSIGN_OR_RETURN(const TensorSpec value, ParseSpec(value_type));
      spec = {key, value};
    }
    ASSIGN_OR_RETURN(const MapInfo map, client.EmptyTensorMap(name.text, spec));
    return Print("Created " + Synopsis(map));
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
    // Zero would turn the check off.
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

int64_t CountEntries(const std::optional<MapSpec>& spec, const MapEntries& entries) {
  return spec ? static_cast<int64_t>(CountRows(entries.keys)) : 1;
}

// Of a load or an export.
class Progress {
 public:
  void Update(int64_t entries, std::optional<double> fraction) {
    line_.Show(fmt::format(
        "{}{} entries, {:.0f} a second", fraction ? fmt::format("{:3.0f}%  ", *fraction * 100) : "",
        entries, static_cast<double>(entries) / absl::ToDoubleSeconds(absl::Now() - start_)));
  }

 private:
  const absl::Time start_ = absl::Now();
  StatusLine line_;
};

// Sends a map to the server as its file is read.
class Uploader final : public MapSink {
 public:
  Uploader(const Client& client, ImportHeader header, const Input& input)
      : client_(client), header_(std::move(header)), input_(input) {}

  absl::Status Begin(const std::optional<MapSpec>& spec) override {
    header_.spec = spec;
    absl::StatusOr<ImportStream> stream = client_.ImportMap(header_);
    if (!stream.ok()) return failure_ = stream.status();
    stream_ = *std::move(stream);
    return absl::OkStatus();
  }

  absl::Status Write(const MapEntries& entries) override {
    count_ += CountEntries(header_.spec, entries);
    progress_.Update(count_, input_.fraction_read());
    return failure_ = stream_->Write(entries);
  }

  absl::StatusOr<MapInfo> Commit() { return stream_->Commit(); }

  bool has_begun() const { return stream_.has_value(); }
  int64_t count() const { return count_; }
  // The server's refusal, without the name of the file that a reader puts before it.
  const absl::Status& failure() const { return failure_; }

 private:
  const Client& client_;
  ImportHeader header_;
  const Input& input_;
  std::optional<ImportStream> stream_;
  Progress progress_;
  int64_t count_ = 0;
  absl::Status failure_;
};

// What the options, or the map that is replaced, say of a side that the file leaves open.
std::optional<TensorSpec> KnownSpec(const TypeChoice& type) {
  const std::optional<DType> dtype = type.dtype ? type.dtype : type.expected_dtype;
  if (!dtype) return std::nullopt;
  return TensorSpec{*dtype, type.shape.value_or(type.expected_shape.value_or(Shape()))};
}

struct Load {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  const Parameter& file =
      command.OptionalArgument("FILE", "A key and then its value on each row, JSON, or an export");
  const Parameter& keys = command.Option("--keys FILE", "In place of FILE: a row for each key");
  const Parameter& values = command.Option("--values FILE", "And a row for each value");
  SideOptions key_options = SideOptions::Keys(command);
  SideOptions value_options = SideOptions::Values(command);
  Command replacing = command.Section("Replacing a map");
  const Parameter& replace = replacing.Flag("--replace", "Take the place of a map of this name");
  const Parameter& expect_id = replacing.Option("--expect-id ID", "Only if it has this id");
  const Parameter& allow_empty = replacing.Flag("--allow-empty", "Even with no entries");
  const Parameter& allow_spec_change =
      replacing.Flag("--allow-spec-change", "Even with other types");
  InputOptions files{command};

  struct Loaded {
    MapInfo map;
    int64_t rows = 0;
  };

  absl::Status Run(const Client& client) const {
    if (file.given == keys.given || keys.given != values.given) {
      return InvalidArgument("give either FILE, or --keys and --values");
    }
    ASSIGN_OR_RETURN(const Loaded loaded, Upload(client));
    RETURN_IF_ERROR(Print("Loaded " + Synopsis(loaded.map)));
    if (loaded.rows <= loaded.map.size) return absl::OkStatus();
    return Print(Counted(static_cast<size_t>(loaded.rows - loaded.map.size), "row", "rows") +
                 " repeated a key; the last of each was kept.\n");
  }

  // Also spares the user a long upload that is bound to be refused.
  absl::StatusOr<MapSelection> Select(const Client& client) const {
    const absl::StatusOr<MapInfo> old = client.GetMap(name.text);
    if (!old.ok() && ReasonOf(old.status()) != Reason::kMapAbsent) return old.status();
    if (old.ok() && !replace.given) {
      return InvalidArgument("map {} exists; give --replace to replace it", Quoted(name.text));
    }
    const std::optional<MapSpec> spec =
        old.ok() && !allow_spec_change.given ? old->spec : std::nullopt;
    MapSelection selection;
    ASSIGN_OR_RETURN(selection.keys, key_options.Select(spec));
    ASSIGN_OR_RETURN(selection.values, value_options.Select(spec));
    return selection;
  }

  absl::StatusOr<Loaded> Upload(const Client& client) const {
    ASSIGN_OR_RETURN(const ReadOptions options, files.Parse());
    ASSIGN_OR_RETURN(const uint64_t id, ParsePositive<uint64_t>(expect_id));
    ASSIGN_OR_RETURN(Input input, Input::Open(file.given ? file.text : values.text));
    ASSIGN_OR_RETURN(const MapSelection selection, Select(client));
    Uploader uploader(client,
                      {.map_name = name.text,
                       .replace = replace.given,
                       .expected_map_id = id,
                       .allow_spec_change = allow_spec_change.given},
                      input);
    const absl::Status read = file.given ? ReadMap(input, options, selection, uploader)
                                         : ReadPair(input, options, selection, uploader);
    RETURN_IF_ERROR(uploader.failure());
    RETURN_IF_ERROR(read);

    if (uploader.count() == 0 && replace.given && !allow_empty.given) {
      return InvalidArgument("{} has no entries; give --allow-empty to replace a map with none",
                             input.name());
    }
    if (!uploader.has_begun()) {
      const std::optional<TensorSpec> key = KnownSpec(selection.keys.type);
      const std::optional<TensorSpec> value = KnownSpec(selection.values.type);
      if (!key || !value) {
        return InvalidArgument(
            "{} has no entries to infer types from; give --key-type and --value-type",
            input.name());
      }
      RETURN_IF_ERROR(uploader.Begin(MapSpec{*key, *value}));
    }
    ASSIGN_OR_RETURN(MapInfo map, uploader.Commit());
    return Loaded{std::move(map), uploader.count()};
  }

  absl::Status ReadPair(Input& value_input, const ReadOptions& options,
                        const MapSelection& selection, MapSink& sink) const {
    ASSIGN_OR_RETURN(Input key_input, Input::Open(keys.text));
    return ReadMapPair(key_input, value_input, options, selection, sink);
  }
};

struct Export {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  const Parameter& keys = command.Option("--keys FILE", "In place of --output: the keys");
  const Parameter& values = command.Option("--values FILE", "And their values, in the same order");
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    if (keys.given != values.given || (keys.given && output.given())) {
      return InvalidArgument("--keys and --values go together, without --output or --format");
    }
    ASSIGN_OR_RETURN(ExportStream stream, client.ExportMap(name.text));
    const MapInfo& map = stream.info();
    Outputs outputs;
    ASSIGN_OR_RETURN(const std::unique_ptr<MapWriter> writer, OpenWriter(outputs, map));
    // On standard output, the entries themselves show how far it has come.
    const bool shows_progress = keys.given || (output.path.given && output.path.text != "-");
    Progress progress;
    for (int64_t count = 0;;) {
      ASSIGN_OR_RETURN(const std::optional<MapEntries> entries, stream.Next());
      if (!entries) break;
      RETURN_IF_ERROR(writer->Write(*entries));
      count += CountEntries(map.spec, *entries);
      if (shows_progress) {
        progress.Update(count, static_cast<double>(count) / static_cast<double>(map.size));
      }
    }
    RETURN_IF_ERROR(writer->Finish());
    return outputs.Commit();
  }

  absl::StatusOr<std::unique_ptr<MapWriter>> OpenWriter(Outputs& outputs,
                                                        const MapInfo& map) const {
    if (!keys.given) {
      ASSIGN_OR_RETURN(const Destination whole, output.Open(outputs));
      return MakeMapWriter(*whole.output, *whole.format, map);
    }
    ASSIGN_OR_RETURN(const Destination key_file, outputs.Open(keys));
    ASSIGN_OR_RETURN(const Destination value_file, outputs.Open(values));
    return MakeMapPairWriter(*key_file.output, *key_file.format, *value_file.output,
                             *value_file.format, map);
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

void AddTransferCommands(const Command& map) {
  map.Add<Load>("load",
                {"Build a map from files, and publish it in one step",
                 "tensorops map load items items.csv\n"
                 "tensorops map load items --keys ids.npy --values vectors.npy --replace\n"
                 "tensorops map load prices sales.csv --key-columns sku --value-columns price\n"
                 "zcat items.tsv.gz | tensorops map load items - --value-type float16"});
  map.Add<Export>("export", {"Write out a map as it is at one moment",
                             "tensorops map export items -o items.csv\n"
                             "tensorops map export items --keys ids.npy --values vectors.npy"});
}

}  // namespace tensorops::cli
