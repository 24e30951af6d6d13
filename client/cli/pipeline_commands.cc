#include <absl/strings/ascii.h>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "client/cpp/pipelines.h"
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
                                               const ByName<TensorSpec>& declared) {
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
  std::erase_if(missing, [&](const auto& input) { return arguments.contains(input.first); });
  if (missing.empty()) return arguments;
  return InvalidArgument("the pipeline also needs {}; give each as NAME=TENSOR",
                         InputsText(missing));
}

absl::StatusOr<ByName<Tensor>> ReadInputs(const std::vector<std::string>& texts,
                                          const ByName<TensorSpec>& declared,
                                          const InputOptions& files) {
  ASSIGN_OR_RETURN(const ByName<Assignment> arguments, MatchInputs(texts, declared));
  ByName<Tensor> inputs;
  for (const auto& [name, argument] : arguments) {
    const TensorSpec& spec = declared.at(name);
    // A file that has a dtype keeps it, for the library to convert.
    ASSIGN_OR_RETURN(const Tensor tensor,
                     argument.ReadTensor(files, {.expected_dtype = spec.dtype}));
    inputs[name] = WithDeclaredAxes(tensor, spec.shape);
  }
  return inputs;
}

struct RunOnce {
  Command command;
  const Parameter& source =
      command.Argument("PIPELINE", "The name of one on the server, or a .json or .txtpb file");
  const Parameter& inputs = command.OptionalArguments(
      "INPUTS", "Each is NAME=TENSOR, or NAME:COLUMNS=FILE for some columns of a table");
  InputOptions files{command};
  NamedOutputOptions results{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::optional<PipelineSpec::Format> format, FormatOfFile(source.text));
    ASSIGN_OR_RETURN(const PipelineSpec pipeline, format ? ReadPipeline(source.text, *format)
                                                         : FindPipeline(client, source.text));
    RETURN_IF_ERROR(results.Check("the pipeline", pipeline.output_names()));
    ASSIGN_OR_RETURN(const ByName<Tensor> tensors,
                     ReadInputs(inputs.texts, pipeline.inputs(), files));
    ASSIGN_OR_RETURN(const PipelineResult result, format
                                                      ? client.RunPipeline(pipeline, tensors)
                                                      : client.RunPipeline(source.text, tensors));
    return results.Write({result.outputs.begin(), result.outputs.end()});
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

  absl::Status Run(const Client& client) const {
    if (format.given && format.text != "txtpb" && format.text != "json") {
      return InvalidArgument("--format is {}, but needs to be txtpb or json", Quoted(format.text));
    }
    ASSIGN_OR_RETURN(const PipelineSpec pipeline, FindPipeline(client, name.text));
    ASSIGN_OR_RETURN(const std::string text,
                     pipeline.ToText(format.text == "json" ? PipelineSpec::Format::kJson
                                                           : PipelineSpec::Format::kText));
    return Print(text);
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
}

}  // namespace tensorops::cli
