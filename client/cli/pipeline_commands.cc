#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/io/json.h"
#include "client/cli/io/json_files.h"
#include "client/cli/io/tensor_files.h"
#include "client/cli/io/text.h"
#include "client/cli/io/type_names.h"
#include "client/cli/named_pipeline.h"
#include "client/cli/outputs.h"
#include "client/cli/reports.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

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

// One NAME=TENSOR or NAME:COLUMNS=FILE.
struct InputArgument {
  Parameter source;
  std::vector<std::string> columns;
};

absl::StatusOr<ByName<InputArgument>> MatchInputs(const std::vector<std::string>& texts,
                                                  const ByName<TensorSpec>& declared) {
  ByName<InputArgument> arguments;
  for (const std::string& text : texts) {
    const size_t equals = text.find('=');
    if (equals == text.npos) {
      return InvalidArgument("an input is {}, but needs to be NAME=TENSOR", Quoted(text));
    }
    const size_t colon = std::min(text.find(':'), equals);
    const std::string name = text.substr(0, colon);
    if (!declared.contains(name)) {
      return InvalidArgument("there is no input {}; the pipeline takes {}", Quoted(name),
                             InputsText(declared));
    }
    InputArgument argument = {{name, true, text.substr(equals + 1)}, {}};
    if (colon != equals) argument.columns = SplitList(text.substr(colon + 1, equals - colon - 1));
    if (!arguments.emplace(name, std::move(argument)).second) {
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
  ASSIGN_OR_RETURN(const ByName<InputArgument> arguments, MatchInputs(texts, declared));
  ByName<Tensor> inputs;
  for (const auto& [name, argument] : arguments) {
    const TensorSpec& spec = declared.at(name);
    const std::string with_columns = name + ":COLUMNS=FILE";
    // A file that has a dtype keeps it, for the library to convert.
    const Selection selection = {{.expected_dtype = spec.dtype}, argument.columns, with_columns};
    ASSIGN_OR_RETURN(const Tensor tensor, files.ReadTensor(argument.source, selection));
    inputs[name] = WithDeclaredAxes(tensor, spec.shape);
  }
  return inputs;
}

// Where the outputs of a run go.
struct ResultOptions {
  Command parent;
  OutputOptions output{parent};
  const Parameter& directory = output.command.Option(
      "--output-dir DIR", "Write a file for each output, as npy unless there is a --format");
  const Parameter& select = output.command.Option(
      "--select LIST", "Only these outputs; one alone is written as a tensor");

  absl::Status Check(const PipelineSpec& pipeline) const {
    if (directory.given && output.path.given) {
      return InvalidArgument("give --output or --output-dir, not both");
    }
    const std::vector<std::string>& names = pipeline.output_names();
    for (const std::string& name : ListOf(select)) {
      if (std::binary_search(names.begin(), names.end(), name)) continue;
      return InvalidArgument("there is no output {}; the pipeline gives {}", Quoted(name),
                             fmt::format("{}", fmt::join(names, ", ")));
    }
    return absl::OkStatus();
  }

  absl::Status Write(ByName<Tensor> tensors) const {
    const std::vector<std::string> selected = ListOf(select);
    std::erase_if(tensors, [&](const auto& tensor) {
      return select.given && std::count(selected.begin(), selected.end(), tensor.first) == 0;
    });
    Outputs outputs;
    if (directory.given) {
      RETURN_IF_ERROR(WriteFiles(outputs, tensors));
    } else {
      ASSIGN_OR_RETURN(const Destination destination, output.Open(outputs));
      RETURN_IF_ERROR(WriteTogether(destination, tensors));
    }
    return outputs.Commit();
  }

  absl::Status WriteFiles(Outputs& outputs, const ByName<Tensor>& tensors) const {
    const std::string extension = "." + (output.format.given ? output.format.text : "npy");
    if (!FormatOfExtension(extension)) {
      return InvalidArgument("--output-dir needs the --format csv, tsv, json, npy or pb");
    }
    std::error_code error;
    std::filesystem::create_directories(directory.text, error);
    if (error) return InvalidArgument("cannot create {}: {}", directory.text, error.message());
    for (const auto& [name, tensor] : tensors) {
      if (name.find_first_of(std::string_view("/\0", 2)) != name.npos) {
        return InvalidArgument(
            "no file can be named after the output {}; use --select and --output", Quoted(name));
      }
      const std::string path = fmt::format("{}/{}{}", directory.text, name, extension);
      RETURN_IF_ERROR(WithContext(path, outputs.Write({directory.name, true, path}, tensor)));
    }
    return absl::OkStatus();
  }

  absl::Status WriteTogether(Destination destination, const ByName<Tensor>& tensors) const {
    const bool holds_several =
        destination.format == Format::kTable || destination.format == Format::kJson;
    if (tensors.size() == 1 && (select.given || !holds_several)) {
      return WriteTensor(*destination.output, destination.format, tensors.begin()->second);
    }
    if (!holds_several) {
      return InvalidArgument(
          "the result is several tensors, which only table and json can hold; --select takes one, "
          "and --output-dir writes a file for each");
    }
    return destination.format == Format::kJson ? WriteObject(*destination.output, tensors)
                                               : WriteTables(*destination.output, tensors);
  }

  static absl::Status WriteObject(Output& file, const ByName<Tensor>& tensors) {
    std::vector<std::string> members;
    for (const auto& [name, tensor] : tensors) {
      ASSIGN_OR_RETURN(const std::string key, QuoteJson(name));
      ASSIGN_OR_RETURN(const std::string value, JsonText(tensor));
      members.push_back(fmt::format("{}: {}", key, value));
    }
    return file.Write(fmt::format("{{{}}}\n", fmt::join(members, ",\n ")));
  }

  static absl::Status WriteTables(Output& file, const ByName<Tensor>& tensors) {
    std::string_view gap;
    for (const auto& [name, tensor] : tensors) {
      RETURN_IF_ERROR(file.Write(fmt::format("{}{}: ", std::exchange(gap, "\n"), Printable(name))));
      RETURN_IF_ERROR(WriteTensor(file, Format::kTable, tensor));
    }
    return absl::OkStatus();
  }
};

struct RunOnce {
  Command command;
  const Parameter& source =
      command.Argument("PIPELINE", "The name of one on the server, or a .json or .txtpb file");
  const Parameter& inputs = command.OptionalArguments(
      "INPUTS", "Each is NAME=TENSOR, or NAME:COLUMNS=FILE for some columns of a table");
  InputOptions files{command};
  ResultOptions results{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::optional<PipelineSpec::Format> format, FormatOfFile(source.text));
    ASSIGN_OR_RETURN(const PipelineSpec pipeline, format ? ReadPipeline(source.text, *format)
                                                         : FindPipeline(client, source.text));
    RETURN_IF_ERROR(results.Check(pipeline));
    ASSIGN_OR_RETURN(const ByName<Tensor> tensors,
                     ReadInputs(inputs.texts, pipeline.inputs(), files));
    ASSIGN_OR_RETURN(PipelineResult result, format ? client.RunPipeline(pipeline, tensors)
                                                   : client.RunPipeline(source.text, tensors));
    return results.Write(std::move(result.outputs));
  }
};

struct List {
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
  pipeline.Add<List>("list", {"Give the server's pipelines, with their inputs and outputs",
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
