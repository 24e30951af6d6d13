// `map load` and `map export`.

#include <absl/strings/ascii.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cstdio>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/cli/upload.h"
#include "client/formats/files.h"
#include "client/formats/parquet/entry_writer.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "wire/map_messages.h"

namespace tensorops::cli {
namespace {

struct RowCounts {
  int64_t written = 0;
  // Left out by the reader, for repeating a key.
  int64_t skipped = 0;
};

absl::Status PrintRepeats(int64_t rows, std::string_view kept) {
  if (rows <= 0) return absl::OkStatus();
  return Print(fmt::format("{} repeated a key; the {} of each was kept.\n",
                           Counted(static_cast<size_t>(rows), "row", "rows"), kept));
}

// Says on standard error how the file is being read, and counts its rows on their way to a sink.
class ReportingSink final : public MapSink {
 public:
  ReportingSink(std::string files, MapSink& sink) : files_(std::move(files)), sink_(sink) {}

  void TakeSummary(const ReadSummary& summary) override { summary_ = summary; }
  void TakeOptions(const MapOptions& options) override { sink_.TakeOptions(options); }
  void TakePosition(uint64_t position) override { sink_.TakePosition(position); }
  void SkipRepeatedKey() override { ++rows_.skipped; }

  absl::Status Begin(const std::optional<MapSpec>& spec) override {
    has_begun_ = true;
    spec_ = spec;
    if (summary_) {
      const std::string text =
          fmt::format("Reading {}{}{}\n  key:   {}, from {}\n  value: {}, from {}\n", files_,
                      summary_->layout.empty() ? "" : " as ", summary_->layout,
                      spec ? NameOf(spec->key) : "any", summary_->keys,
                      spec ? NameOf(spec->value) : "any", summary_->values);
      PrintNote(Printable(text, "\n"));
      if (spec && spec->value.dtype == DType::kDouble && !spec->value.shape.empty()) {
        PrintNote("  float64 rows cannot be pooled; --value-type float32 rounds them\n");
      }
    }
    return sink_.Begin(spec);
  }

  absl::Status Write(const MapEntries& entries) override {
    rows_.written += CountEntries(spec_, entries.keys);
    return sink_.Write(entries);
  }

  absl::Status WriteTransferred(const TransferredEntries& entries) override {
    rows_.written += CountEntries(spec_, entries.keys);
    return sink_.WriteTransferred(entries);
  }

  bool has_begun() const { return has_begun_; }
  RowCounts rows() const { return rows_; }

 private:
  const std::string files_;
  MapSink& sink_;
  std::optional<ReadSummary> summary_;
  std::optional<MapSpec> spec_;
  bool has_begun_ = false;
  RowCounts rows_;
};

// For --dry-run: prints the first rows, and drops the rest.
class Preview final : public MapSink {
 public:
  explicit Preview(const Input& input) : input_(input) {}

  absl::Status Begin(const std::optional<MapSpec>& spec) override {
    spec_ = spec;
    ASSIGN_OR_RETURN(output_, Output::Open("-"));
    ASSIGN_OR_RETURN(writer_, MakeMapWriter(*output_, kTable, {.name = "", .spec = spec}));
    return absl::OkStatus();
  }

  absl::Status Write(const MapEntries& entries) override {
    constexpr int64_t kShownRows = 5;
    const int64_t before = std::exchange(rows_, rows_ + CountEntries(spec_, entries.keys));
    progress_.Update(rows_, input_.fraction_read());
    if (before >= kShownRows) return absl::OkStatus();
    const auto shown = static_cast<size_t>(std::min(rows_, kShownRows) - before);
    // Only the server validates a .pb file's entries, and a dry run does not send them.
    if (spec_ && (entries.keys.rank() == 0 || entries.values.rank() == 0 ||
                  CountRows(entries.values) < shown)) {
      return InvalidArgument("its keys and values do not pair up");
    }
    RETURN_IF_ERROR(writer_->Write(
        spec_ ? MapEntries{entries.keys.Rows(0, shown), entries.values.Rows(0, shown)} : entries));
    return output_->Flush();
  }

  const std::optional<MapSpec>& spec() const { return spec_; }

 private:
  const Input& input_;
  std::optional<MapSpec> spec_;
  std::unique_ptr<Output> output_;
  std::unique_ptr<MapWriter> writer_;
  Progress progress_;
  int64_t rows_ = 0;
};

// What the options, or the map that is replaced, say about the key's or value's type, for an empty
// file.
std::optional<TensorSpec> KnownSpec(const TypeChoice& type) {
  const std::optional<DType> dtype = type.dtype ? type.dtype : type.expected_dtype;
  if (!dtype) return std::nullopt;
  return TensorSpec{*dtype, type.shape.value_or(type.expected_shape.value_or(Shape()))};
}

struct Load {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  const Parameter& file = command.OptionalArgument(
      "FILE", "A table, Parquet, JSON, arrays, word vectors, a vocabulary or an export");
  const Parameter& keys =
      command.Option("--keys FILE", "In place of FILE: a row for each key [the row numbers]");
  const Parameter& values =
      command.Option("--values FILE", "And a row for each value [the row numbers]");
  SideOptions key_options = SideOptions::Keys(command);
  SideOptions value_options = SideOptions::Values(command);
  MapOptionFlags option_flags{command};
  const Parameter& dry_run =
      command.Flag("--dry-run", "Read it all and show the first rows, but change nothing");
  Command replacing = command.Section("Replacing a map");
  const Parameter& replace = replacing.Flag("--replace", "Take the place of a map of this name");
  const Parameter& expect_id = replacing.Option("--expect-id ID", "Only if it has this id");
  const Parameter& allow_empty = replacing.Flag("--allow-empty", "Even with no entries");
  const Parameter& allow_spec_change =
      replacing.Flag("--allow-spec-change", "Even with other types");
  InputOptions files{command};

  absl::Status Run(const Client& client) const {
    if (file.given == (keys.given || values.given)) {
      return InvalidArgument("give either FILE, or --keys and --values");
    }
    // The file whose progress is shown.
    const std::string& path = (file.given ? file : values.given ? values : keys).text;
    ASSIGN_OR_RETURN(const ReadOptions options, files.Parse());
    ImportHeader header = {.map_name = name.text,
                           .replace = replace.given,
                           .allow_spec_change = allow_spec_change.given};
    ASSIGN_OR_RETURN(header.expected_map_id, ParsePositive<uint64_t>(expect_id));
    ASSIGN_OR_RETURN(const ChosenOptions chosen, option_flags.Parse());
    ASSIGN_OR_RETURN(Input input, Input::Open(path));
    ASSIGN_OR_RETURN(const MapSelection selection, Select(client, chosen));
    if (dry_run.given) return DryRun(input, options, selection);

    ASSIGN_OR_RETURN(const Loaded loaded,
                     Upload(client, std::move(header), chosen, input, options, selection));
    RETURN_IF_ERROR(Print("Loaded " + Synopsis(loaded.map)));
    RETURN_IF_ERROR(PrintRepeats(loaded.rows.skipped, "first"));
    return PrintRepeats(loaded.rows.written - loaded.map.size, "last");
  }

  struct Loaded {
    MapInfo map;
    RowCounts rows;
  };

  // The line of progress is gone when this returns.
  absl::StatusOr<Loaded> Upload(const Client& client, ImportHeader header,
                                const ChosenOptions& chosen, Input& input,
                                const ReadOptions& options, const MapSelection& selection) const {
    Uploader uploader(client, std::move(header), input, chosen);
    const absl::StatusOr<RowCounts> rows = Read(input, options, selection, uploader);
    RETURN_IF_ERROR(uploader.failure());
    RETURN_IF_ERROR(rows.status());
    ASSIGN_OR_RETURN(MapInfo map, uploader.Commit());
    return Loaded{std::move(map), *rows};
  }

  absl::Status DryRun(Input& input, const ReadOptions& options,
                      const MapSelection& selection) const {
    auto preview = std::make_unique<Preview>(input);
    ASSIGN_OR_RETURN(const RowCounts rows, Read(input, options, selection, *preview));
    const MapInfo map = {.name = name.text, .spec = preview->spec(), .size = rows.written};
    preview.reset();
    return Print("Would load " + Synopsis(map));
  }

  // Chooses the columns and types. It also refuses an existing map before a long upload starts.
  absl::StatusOr<MapSelection> Select(const Client& client, const ChosenOptions& chosen) const {
    std::optional<MapSpec> spec;
    if (!dry_run.given || replace.given) {
      const absl::StatusOr<MapInfo> old = client.GetMap(name.text);
      if (!old.ok() && ReasonOf(old.status()) != Reason::kMapAbsent) return old.status();
      if (old.ok() && !replace.given) {
        return InvalidArgument("map {} exists; give --replace to replace it", Quoted(name.text));
      }
      if (old.ok() && !allow_spec_change.given) spec = old->spec;
    }
    MapSelection selection;
    ASSIGN_OR_RETURN(selection.keys, key_options.Select(spec));
    ASSIGN_OR_RETURN(selection.values, value_options.Select(spec));
    if (!spec && chosen.encoding.value_or(RowEncoding::kNone) != RowEncoding::kNone) {
      selection.values.type.expected_dtype = DType::kFloat;
    }
    return selection;
  }

  // On success, the sink has had its Begin call, even if the file has no entries.
  absl::StatusOr<RowCounts> Read(Input& input, const ReadOptions& options,
                                 const MapSelection& selection, MapSink& sink) const {
    std::optional<Input> key_input;
    if (keys.given && values.given) {
      ASSIGN_OR_RETURN(key_input, Input::Open(keys.text));
    }
    ReportingSink reporter(key_input ? key_input->name() + " and " + input.name() : input.name(),
                           sink);
    Input* const key_side = key_input ? &*key_input : keys.given ? &input : nullptr;
    RETURN_IF_ERROR(file.given ? ReadMap(input, options, selection, reporter)
                               : ReadMapPair(key_side, values.given ? &input : nullptr, options,
                                             selection, reporter));
    if (reporter.rows().written == 0 && replace.given && !allow_empty.given) {
      return InvalidArgument("{} has no entries; give --allow-empty to replace a map with none",
                             input.name());
    }
    if (!reporter.has_begun()) {
      const std::optional<TensorSpec> key = KnownSpec(selection.keys.type);
      const std::optional<TensorSpec> value = KnownSpec(selection.values.type);
      if (!key || !value) {
        return InvalidArgument(
            "{} has no entries to infer types from; give --key-type and --value-type",
            input.name());
      }
      RETURN_IF_ERROR(sink.Begin(MapSpec{*key, *value}));
    }
    return reporter.rows();
  }
};

struct Export {
  Command command;
  const Parameter& name = command.Argument("NAME", "The map");
  const Parameter& keys = command.Option("--keys FILE", "In place of --output: the keys");
  const Parameter& values = command.Option("--values FILE", "And their values, in the same order");
  const Parameter& info =
      command.Option("--info FILE", "Also the map's position and so on at that moment, as JSON");
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    if (keys.given != values.given || (keys.given && output.given())) {
      return InvalidArgument("--keys and --values go together, without --output or --format");
    }
    const bool is_parquet = output.format.given
                                ? output.format.text == kParquet.name
                                : absl::AsciiStrToLower(output.path.text).ends_with(".parquet");
    if (is_parquet) return WriteParquet(client);
    const Format* const format = output.format.given ? FindFormat(output.format.text, IsWritable)
                                                     : FormatOfExtension(output.path.text);
    return Write(client, {.encoded = format != nullptr && format->keeps_encoded_rows},
                 std::bind_front(&Export::OpenWriter, this));
  }

  absl::Status WriteParquet(const Client& client) const {
    parquet::TextSides text = {true, true};
    const auto open = [&](Outputs& outputs, const MapInfo& map) -> StatusOrPtr<MapWriter> {
      ASSIGN_OR_RETURN(const Destination file, outputs.OpenAs(output.path, kParquet));
      return parquet::MakeEntryWriter(*file.output, map, text);
    };
    while (true) {
      const parquet::TextSides before = text;
      absl::Status written = Write(client, {}, open);
      if (text == before) return written;
    }
  }

  absl::Status Write(
      const Client& client, const ExportOptions& options,
      absl::FunctionRef<StatusOrPtr<MapWriter>(Outputs&, const MapInfo&)> open) const {
    ASSIGN_OR_RETURN(ExportStream stream, client.ExportMap(name.text, options));
    Outputs outputs;
    ASSIGN_OR_RETURN(const std::unique_ptr<MapWriter> writer, open(outputs, stream.info()));
    RETURN_IF_ERROR(Copy(stream, *writer));
    if (info.given) RETURN_IF_ERROR(WriteInfo(outputs, stream.info()));
    return outputs.Commit();
  }

  absl::Status Copy(ExportStream& stream, MapWriter& writer) const {
    // Progress is not shown when the entries go to standard output.
    const bool has_file = keys.given || (output.path.given && output.path.text != "-");
    const MapInfo& map = stream.info();
    Progress progress;
    for (int64_t count = 0;;) {
      ASSIGN_OR_RETURN(const std::optional<TransferredEntries> entries, stream.NextTransferred());
      if (!entries) return writer.Finish();
      RETURN_IF_ERROR(writer.WriteTransferred(*entries));
      count += CountEntries(map.spec, entries->keys);
      if (has_file)
        progress.Update(count, static_cast<double>(count) / static_cast<double>(map.size));
    }
  }

  absl::Status WriteInfo(Outputs& outputs, const MapInfo& map) const {
    std::string json;
    RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(wire::EncodeMapInfo(map), &json));
    ASSIGN_OR_RETURN(const Destination file, outputs.OpenAs(info, kJson));
    return file.output->Write(json + "\n");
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

void AddTransferCommands(const Command& map) {
  map.Add<Load>("load",
                {"Build a map from files, and publish it in one step",
                 "tensorops map load items items.parquet --dry-run\n"
                 "tensorops map load items --keys ids.npy --values vectors.npy --replace\n"
                 "tensorops map load prices sales.csv.gz --key-columns sku --value-columns price\n"
                 "tensorops map load words glove.6B.100d.txt --encoding int8\n"
                 "tensorops map load tokens --keys vocab.txt --values model.safetensors "
                 "--value-columns embeddings.word_embeddings.weight"});
  map.Add<Export>("export", {"Write out a map as it is at one moment, also as .parquet",
                             "tensorops map export items -o items.safetensors\n"
                             "tensorops map export items --keys ids.npy --values vectors.npy"});
}

}  // namespace tensorops::cli
