#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cli/command_line.h"
#include "client/cli/io/format.h"
#include "client/cli/io/output.h"

namespace tensorops::cli {

struct Destination {
  Output* output;
  Format format;
};

// The outputs of one run. No file appears until all of them have been written.
class Outputs {
 public:
  // Standard output if `path` was not given. The format is `format` if that was given, else the
  // path's extension's, else the table.
  absl::StatusOr<Destination> Open(const Parameter& path, const Parameter& format = {});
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
  const Parameter& format = command.Option(
      "-f,--format FORMAT", "table, csv, tsv, json, npy or pb [by extension, else table]");

  bool given() const { return path.given || format.given; }
  absl::StatusOr<Destination> Open(Outputs& outputs) const { return outputs.Open(path, format); }
  // Writes and commits `result`, and with it `extra` if its path was given.
  absl::Status Write(const Tensor& result, const Parameter& extra_path = {},
                     const Tensor& extra = {}) const;
};

// Writes to standard output.
absl::Status Print(std::string_view text);

}  // namespace tensorops::cli
