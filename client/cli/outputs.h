#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/cli/command_line.h"
#include "client/formats/files.h"
#include "client/io/file.h"

namespace tensorops::cli {

struct Destination {
  Output* output;
  const Format* format;
};

// The outputs of one run. No file appears until all of them have been written.
class Outputs {
 public:
  // Standard output if `path` was not given. The format is `format` if that was given, else the
  // path's extension's, else the table.
  absl::StatusOr<Destination> Open(const Parameter& path, const Parameter& format = {});
  absl::StatusOr<Destination> OpenAs(const Parameter& path, const Format& format);
  absl::Status Write(const Parameter& path, const Tensor& tensor, const Parameter& format = {});
  absl::Status Commit();

 private:
  std::vector<std::unique_ptr<Output>> outputs_;
};

// The options that say where a command's result goes.
struct OutputOptions {
  Command parent;
  Command command = parent.Section("Output");
  const Parameter& path = command.Option("-o,--output FILE", "In place of standard output");
  const Parameter& format =
      command.Option("-f,--format FORMAT", FormatNames() + " [by extension, else table]");

  bool given() const { return path.given || format.given; }
  absl::StatusOr<Destination> Open(Outputs& outputs) const { return outputs.Open(path, format); }
  // Writes and commits `result`, and with it `extra` if its path was given.
  absl::Status Write(const Tensor& result, const Parameter& extra_path = {},
                     const Tensor& extra = {}) const;
  absl::Status WriteList(const std::vector<Tensor>& tensors) const;
};

// The options that say where a result of several named tensors goes.
struct NamedOutputOptions {
  Command parent;
  OutputOptions output{parent};
  const Parameter& directory = output.command.Option(
      "--output-dir DIR", "Write a file for each output, as npy unless there is a --format");
  const Parameter& select = output.command.Option(
      "--select LIST", "Only these outputs; one alone is written as a tensor");

  // Call this before Write. `names` are those of the result, and `source` is such as "the
  // pipeline".
  absl::Status Check(std::string_view source, const std::vector<std::string>& names) const;
  absl::Status Write(NamedTensors tensors) const;
};

// Writes to standard output.
absl::Status Print(std::string_view text);
// Writes to standard error.
void PrintNote(std::string_view text);

// While it lives, it takes what this thread would give to Print, PrintNote and a StatusLine.
class Redirection {
 public:
  explicit Redirection(std::function<void(std::string_view)> sink);
  Redirection(const Redirection&) = delete;
  ~Redirection();

  const std::function<void(std::string_view)> sink;

 private:
  const Redirection* const outer_;
};

// Live progress on standard error. A terminal gets one line that is rewritten and at last erased; a
// log gets a line every few seconds. Short work shows nothing.
class StatusLine {
 public:
  StatusLine();
  StatusLine(const StatusLine&) = delete;
  ~StatusLine();

  void Show(const std::string& text);

 private:
  using Clock = std::chrono::steady_clock;

  const bool on_terminal_;
  bool shown_ = false;
  Clock::time_point last_ = Clock::now();
};

}  // namespace tensorops::cli
