#include "client/cli/outputs.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "client/cli/inputs.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

absl::StatusOr<const Format*> ChooseFormat(const std::string& path, const Parameter& format) {
  if (format.given) return ParseFormat(format.text);
  if (path == "-") return &kTable;
  if (const Format* const implied = FormatOfExtension(path)) return implied;
  return InvalidArgument("{} needs to end in {}{}", path, FormatNames(HasExtension, "."),
                         format.name.empty() ? "" : ", or to come with --format");
}

absl::Status HoldsOne(bool (*holds_several)(const Format&), std::string_view advice = "") {
  return InvalidArgument("the result is several tensors, which only {} can hold{}",
                         FormatNames(holds_several, "", " and "), advice);
}

absl::Status WriteFiles(const NamedOutputOptions& options, const NamedTensors& tensors,
                        Outputs& outputs) {
  const Parameter& directory = options.directory;
  const Parameter& format = options.output.format;
  const std::string extension = "." + (format.given ? format.text : "npy");
  if (!FormatOfExtension(extension)) {
    return InvalidArgument("--output-dir needs the --format {}", FormatNames(HasExtension));
  }
  std::error_code error;
  std::filesystem::create_directories(directory.text, error);
  if (error) return InvalidArgument("cannot create {}: {}", directory.text, error.message());
  for (const auto& [name, tensor] : tensors) {
    if (name.find_first_of(std::string_view("/\0", 2)) != name.npos) {
      return InvalidArgument("no file can be named after the output {}; use --select and --output",
                             Quoted(name));
    }
    const std::string path = fmt::format("{}/{}{}", directory.text, name, extension);
    RETURN_IF_ERROR(WithContext(path, outputs.Write({directory.name, true, path}, tensor)));
  }
  return absl::OkStatus();
}

absl::Status WriteTogether(const NamedOutputOptions& options, const NamedTensors& tensors,
                           Outputs& outputs) {
  ASSIGN_OR_RETURN(const Destination destination, options.output.Open(outputs));
  const Format& format = *destination.format;
  if (tensors.size() == 1 && (options.select.given || !format.write_named)) {
    return WriteTensor(*destination.output, format, tensors.front().second);
  }
  if (format.write_named) return format.write_named(*destination.output, tensors);
  return HoldsOne([](const Format& each) { return each.write_named != nullptr; },
                  "; --select takes one, and --output-dir writes a file for each");
}

thread_local const Redirection* redirection = nullptr;

// Line wrapping is off while the text is drawn, since a carriage return cannot go back up a row.
void RewriteLine(const std::string& text) {
  std::fprintf(stderr, "\r\x1b[?7l%s\x1b[K\x1b[?7h", text.c_str());
}

}  // namespace

absl::StatusOr<Destination> Outputs::Open(const Parameter& path, const Parameter& format) {
  ASSIGN_OR_RETURN(const Format* const chosen, ChooseFormat(path.given ? path.text : "-", format));
  return OpenAs(path, *chosen);
}

absl::StatusOr<Destination> Outputs::OpenAs(const Parameter& path, const Format& format) {
  const std::string name = path.given ? path.text : "-";
  ASSIGN_OR_RETURN(std::unique_ptr<Output> output, Output::Open(name));
  if (output->is_terminal() && format.is_binary) {
    return InvalidArgument("that format is binary, so it needs --output or a pipe");
  }
  for (const auto& earlier : outputs_) {
    if (output->SharesTargetWith(*earlier)) {
      return InvalidArgument("two results cannot both go to {}", Quoted(name));
    }
  }
  return Destination{outputs_.emplace_back(std::move(output)).get(), &format};
}

absl::Status Outputs::Write(const Parameter& path, const Tensor& tensor, const Parameter& format) {
  ASSIGN_OR_RETURN(const Destination destination, Open(path, format));
  return WriteTensor(*destination.output, *destination.format, tensor);
}

absl::Status Outputs::Commit() {
  for (const auto& output : outputs_) RETURN_IF_ERROR(output->Flush());
  for (const auto& output : outputs_) RETURN_IF_ERROR(output->Commit());
  return absl::OkStatus();
}

absl::Status OutputOptions::Write(const Tensor& result, const Parameter& extra_path,
                                  const Tensor& extra) const {
  Outputs outputs;
  // The extra file first, because what goes to standard output cannot be taken back.
  if (extra_path.given) RETURN_IF_ERROR(outputs.Write(extra_path, extra));
  RETURN_IF_ERROR(outputs.Write(path, result, format));
  return outputs.Commit();
}

absl::Status OutputOptions::WriteList(const std::vector<Tensor>& tensors) const {
  Outputs outputs;
  ASSIGN_OR_RETURN(const Destination destination, Open(outputs));
  if (!destination.format->write_list) {
    return HoldsOne([](const Format& each) { return each.write_list != nullptr; });
  }
  RETURN_IF_ERROR(destination.format->write_list(*destination.output, tensors));
  return outputs.Commit();
}

absl::Status NamedOutputOptions::Check(std::string_view source,
                                       const std::vector<std::string>& names) const {
  if (directory.given && output.path.given) {
    return InvalidArgument("give --output or --output-dir, not both");
  }
  for (const std::string& name : ListOf(select)) {
    if (std::find(names.begin(), names.end(), name) != names.end()) continue;
    return InvalidArgument("there is no output {}; {} gives {}", Quoted(name), source,
                           fmt::format("{}", fmt::join(names, ", ")));
  }
  return absl::OkStatus();
}

absl::Status NamedOutputOptions::Write(NamedTensors tensors) const {
  const std::vector<std::string> selected = ListOf(select);
  std::erase_if(tensors, [&](const auto& tensor) {
    return select.given && std::count(selected.begin(), selected.end(), tensor.first) == 0;
  });
  Outputs outputs;
  RETURN_IF_ERROR((directory.given ? WriteFiles : WriteTogether)(*this, tensors, outputs));
  return outputs.Commit();
}

Redirection::Redirection(std::function<void(std::string_view)> sink)
    : sink(std::move(sink)), outer_(std::exchange(redirection, this)) {}

Redirection::~Redirection() { redirection = outer_; }

void PrintNote(std::string_view text) {
  if (redirection != nullptr) return redirection->sink(text);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

absl::Status Print(std::string_view text) {
  if (redirection != nullptr) {
    redirection->sink(text);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Output> output, Output::Open("-"));
  RETURN_IF_ERROR(output->Write(text));
  return output->Commit();
}

StatusLine::StatusLine() : on_terminal_(redirection == nullptr && isatty(STDERR_FILENO) == 1) {}

StatusLine::~StatusLine() {
  if (on_terminal_ && shown_) RewriteLine("");
}

void StatusLine::Show(const std::string& text) {
  const Clock::time_point now = Clock::now();
  if (now - last_ < std::chrono::milliseconds(on_terminal_ ? 200 : 5000)) return;
  last_ = now;
  shown_ = true;
  if (on_terminal_) return RewriteLine(text);
  PrintNote(text + "\n");
}

}  // namespace tensorops::cli
