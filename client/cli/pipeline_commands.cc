#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <filesystem>

#include "client/cli/bundle.h"
#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/cpp/pipelines.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using client_internal::FindPipeline;

// By the spelling, so that a mistyped file name is not reported as an absent pipeline.
absl::StatusOr<std::optional<PipelineSpec::Format>> FormatOfFile(const std::string& source) {
  const std::string lower = absl::AsciiStrToLower(source);
  if (lower.ends_with(".json")) return std::optional(PipelineSpec::Format::kJson);
  if (lower.ends_with(".txtpb")) return std::optional(PipelineSpec::Format::kText);
  if (source.find('/') == source.npos && source != "-")
    return std::optional<PipelineSpec::Format>();
  return InvalidArgument("a pipeline's file needs to end in .json or .txtpb, but is {}",
                         Quoted(source));
}

absl::StatusOr<PipelineSpec> ReadPipeline(const std::string& path, PipelineSpec::Format format) {
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  ASSIGN_OR_RETURN(const std::string_view text, input.ReadRest());
  absl::StatusOr<PipelineSpec> pipeline = PipelineSpec::Parse(text, format);
  if (!pipeline.ok()) return WithContext(path, pipeline.status());
  // Such as an empty file, whose inputs would otherwise get the blame.
  if (pipeline->output_names().empty()) return InvalidArgument("{}: it has no outputs", path);
  return pipeline;
}

absl::StatusOr<ByName<Assignment>> MatchInputs(const std::vector<std::string>& texts,
                                               const PipelineSpec& pipeline) {
  const ByName<TensorSpec>& declared = pipeline.inputs();
  ByName<Assignment> arguments;
  for (const std::string& text : texts) {
    ASSIGN_OR_RETURN(const Assignment argument, Assignment::Parse(text));
    const std::string& name = argument.source.name;
    if (!declared.contains(name)) {
      return InvalidArgument("there is no input {}; the pipeline takes {}", Quoted(name),
                             InputsText(declared));
    }
    if (!arguments.emplace(name, argument).second) {
      return InvalidArgument("the input {} is given twice", Quoted(name));
    }
  }
  ByName<TensorSpec> missing = declared;
  std::erase_if(missing, [&](const auto& input) {
    return arguments.contains(input.first) || pipeline.is_stored(input.first);
  });
  if (missing.empty()) return arguments;
  return InvalidArgument("the pipeline also needs {}; give each as NAME=TENSOR",
                         InputsText(missing));
}

absl::StatusOr<ByName<Tensor>> ReadInputs(const std::vector<std::string>& texts,
                                          const PipelineSpec& pipeline, const InputOptions& files) {
  ASSIGN_OR_RETURN(const ByName<Assignment> arguments, MatchInputs(texts, pipeline));
  ByName<Tensor> inputs;
  for (const auto& [name, argument] : arguments) {
    const TensorSpec& spec = pipeline.inputs().at(name);
    // A file that has a dtype keeps it, for the library to convert.
    ASSIGN_OR_RETURN(const Tensor tensor,
                     argument.ReadTensor(files, {.expected_dtype = spec.dtype}));
    inputs[name] = WithDeclaredAxes(tensor, spec.shape);
  }
  return inputs;
}

// Zero if there is none.
struct VersionOption {
  Command command;
  const char* help;
  const Parameter& number = command.Option("--version N", help);

  absl::StatusOr<int64_t> Read() const { return ParsePositive<int64_t>(number); }
};

struct RunOnce {
  Command command;
  const Parameter& source =
      command.Argument("PIPELINE", "The name of one on the server, or a .json or .txtpb file");
  const Parameter& inputs = command.OptionalArguments(
      "INPUTS", "Each is NAME=TENSOR, or NAME:COLUMNS=FILE for some columns of a table");
  VersionOption version{command, "Of a named pipeline [the active one]"};
  const Parameter& profile =
      command.Flag("--profile", "Show on standard error where the server's time went");
  InputOptions files{command};
  NamedOutputOptions results{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::optional<PipelineSpec::Format> format, FormatOfFile(source.text));
    ASSIGN_OR_RETURN(const int64_t number, version.Read());
    if (format && number != 0) return InvalidArgument("--version needs a name, not a file");
    ASSIGN_OR_RETURN(const PipelineSpec pipeline, Find(client, format, number));
    RETURN_IF_ERROR(results.Check("the pipeline", pipeline.output_names()));
    ASSIGN_OR_RETURN(const ByName<Tensor> tensors, ReadInputs(inputs.texts, pipeline, files));
    PipelineResult result;
    if (format) {
      ASSIGN_OR_RETURN(result, client.RunPipeline(pipeline, tensors, {profile.given}));
    } else {
      ASSIGN_OR_RETURN(result,
                       client.RunPipelineVersion(source.text, number, tensors, {profile.given}));
    }
    RETURN_IF_ERROR(results.Write({result.outputs.begin(), result.outputs.end()}));
    if (profile.given) PrintNote(ProfileTable(result.profile));
    return absl::OkStatus();
  }

  absl::StatusOr<PipelineSpec> Find(const Client& client,
                                    std::optional<PipelineSpec::Format> format,
                                    int64_t number) const {
    if (format) return ReadPipeline(source.text, *format);
    ASSIGN_OR_RETURN(const VersionedPipeline info, FindPipeline(client, source.text, number));
    return info.pipeline;
  }
};

struct ListPipelines {
  Command command;
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::vector<PipelineInfo> pipelines, client.ListPipelines());
    return report.Print(pipelines);
  }
};

struct Show {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  const Parameter& format = command.Option("-f,--format FORMAT", "txtpb or json [txtpb]");
  VersionOption version{command, "Which one [the active one]"};

  absl::Status Run(const Client& client) const {
    if (format.given && format.text != "txtpb" && format.text != "json") {
      return InvalidArgument("--format is {}, but needs to be txtpb or json", Quoted(format.text));
    }
    ASSIGN_OR_RETURN(const int64_t number, version.Read());
    ASSIGN_OR_RETURN(const VersionedPipeline info, FindPipeline(client, name.text, number));
    ASSIGN_OR_RETURN(const std::string text,
                     info.pipeline.ToText(format.text == "json" ? PipelineSpec::Format::kJson
                                                                : PipelineSpec::Format::kText));
    return Print(text);
  }
};

struct Publish {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  const Parameter& source =
      command.Argument("SOURCE", "A bundle's folder, or a pipeline's .json or .txtpb file");
  VersionOption version{command, "The number to give it [the next]"};
  const Parameter& inactive = command.Flag("--no-activate", "Only callers who name it will get it");
  const Parameter& follow = command.RepeatedOption(
      "--follow NAME=MAP", "Read the map MAP, as it is at each call, for NAME; may be repeated");

  absl::Status Run(const Client& client) const {
    PublishOptions options = {.activate = !inactive.given};
    ASSIGN_OR_RETURN(options.version, version.Read());
    for (const std::string& text : follow.texts) {
      const size_t equals = text.find('=');
      if (equals == text.npos)
        return InvalidArgument("--follow is {}, but needs NAME=MAP", Quoted(text));
      options.follow[text.substr(0, equals)] = text.substr(equals + 1);
    }
    std::error_code ignored;
    ASSIGN_OR_RETURN(const int64_t published,
                     std::filesystem::is_directory(source.text, ignored)
                         ? PublishBundle(client, name.text, source.text, options)
                         : PublishFile(client, options));
    return Print(fmt::format("Published {} version {}, which is {}active\n", Printable(name.text),
                             published, options.activate ? "" : "not "));
  }

  absl::StatusOr<int64_t> PublishFile(const Client& client, const PublishOptions& options) const {
    const std::optional<PipelineSpec::Format> format =
        FormatOfFile(source.text).value_or(std::nullopt);
    if (!format) {
      return InvalidArgument("{} is neither a folder nor a .json or .txtpb file", source.text);
    }
    ASSIGN_OR_RETURN(const PipelineSpec pipeline, ReadPipeline(source.text, *format));
    return client.PublishPipeline(name.text, pipeline, options);
  }
};

// Such as "Deleted rank version 3".
absl::Status PrintVersion(std::string_view verb, const std::string& name, int64_t version) {
  return Print(fmt::format("{} {} version {}\n", verb, Printable(name), version));
}

struct Activate {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  const Parameter& version = command.Argument("VERSION", "Its number");
  const Parameter& expected = command.Option("--expect-active N", "Fail unless this one is active");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const int64_t number, ParsePositive<int64_t>(version));
    ASSIGN_OR_RETURN(const int64_t active, ParsePositive<int64_t>(expected));
    RETURN_IF_ERROR(client.ActivatePipeline(name.text, number, active));
    return PrintVersion("Activated", name.text, number);
  }
};

struct RollBack {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const VersionedPipeline info, FindPipeline(client, name.text));
    // Two people who roll back at once go back one version between them.
    ASSIGN_OR_RETURN(const int64_t version,
                     client.RollbackPipeline(name.text, info.active_version));
    return PrintVersion("Activated", name.text, version);
  }
};

struct Versions {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  ReportOptions report{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const VersionedPipeline info, FindPipeline(client, name.text));
    std::vector<VersionedPipeline> versions;
    for (const int64_t version : info.versions) {
      ASSIGN_OR_RETURN(const auto listed, client.ListPipelineVersions(name.text, version));
      // It may have been deleted since.
      if (listed.empty()) continue;
      versions.push_back(listed[0]);
      versions.back().active_version = info.active_version;
    }
    return report.PrintVersions(versions);
  }
};

struct DeleteVersions {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  const Parameter& version = command.OptionalArgument("VERSION", "Any but the active one");
  const Parameter& all = command.Flag("--all", "Every version, the active one too");

  absl::Status Run(const Client& client) const {
    if (version.given == all.given) return InvalidArgument("give either a VERSION or --all");
    ASSIGN_OR_RETURN(const int64_t number, ParsePositive<int64_t>(version));
    if (version.given) {
      RETURN_IF_ERROR(client.DeletePipelineVersion(name.text, number));
      return PrintVersion("Deleted", name.text, number);
    }
    RETURN_IF_ERROR(client.DeletePipeline(name.text));
    return Print(fmt::format("Deleted every version of {}\n", Printable(name.text)));
  }
};

struct Prune {
  Command command;
  const Parameter& name = command.Argument("NAME", "The pipeline");
  const Parameter& keep = command.Option("--keep N", "How many to keep, the last active first [2]");

  absl::Status Run(const Client& client) const {
    size_t kept = 2;
    if (keep.given && !absl::SimpleAtoi(keep.text, &kept)) {
      return InvalidArgument("--keep is {}, but needs to be a whole number from 0",
                             Quoted(keep.text));
    }
    ASSIGN_OR_RETURN(const std::vector<int64_t> old, client.PrunePipeline(name.text, kept));
    for (const int64_t version : old) RETURN_IF_ERROR(PrintVersion("Deleted", name.text, version));
    return old.empty() ? Print("Nothing to delete\n") : absl::OkStatus();
  }
};

}  // namespace

void AddPipelineCommands(const Command& pipeline) {
  pipeline.Add<ListPipelines>("list", {"Give the server's pipelines, with their inputs and outputs",
                                       "tensorops pipeline list\n"
                                       "tensorops pipeline list --format json"});
  pipeline.Add<Show>("show", {"Print a pipeline's definition",
                              "tensorops pipeline show ranker\n"
                              "tensorops pipeline show ranker --format json >ranker.json"});
  pipeline.Add<RunOnce>(
      "run",
      {"Run a pipeline, reading each input as its declared dtype",
       "tensorops pipeline run ranker price=9.5,120 items='[[1,3],[3,7]]'\n"
       "tensorops pipeline run ranker price:price=rows.csv items:2-9=rows.csv --output-dir out\n"
       "tensorops pipeline run draft.txtpb price=prices.npy --select bucket -o buckets.npy"});
  pipeline.Add<Publish>("publish",
                        {"Store a new version, with a bundle's tables, and activate it",
                         "tensorops pipeline publish ranker bundle/\n"
                         "tensorops pipeline publish ranker ranker.txtpb --no-activate"});
  pipeline.Add<Versions>("versions",
                         {"Give a pipeline's versions, and the maps that each is bound to",
                          "tensorops pipeline versions ranker"});
  pipeline.Add<Activate>("activate", {"Choose the version that answers callers who name none",
                                      "tensorops pipeline activate ranker 3"});
  pipeline.Add<RollBack>("rollback", {"Activate the version that was active before",
                                      "tensorops pipeline rollback ranker"});
  pipeline.Add<DeleteVersions>("delete", {"Remove versions, and the tables that only they brought",
                                          "tensorops pipeline delete ranker 2\n"
                                          "tensorops pipeline delete ranker --all"});
  pipeline.Add<Prune>("prune", {"Delete all but the last active versions and any newer ones",
                                "tensorops pipeline prune ranker --keep 3"});
}

}  // namespace tensorops::cli
