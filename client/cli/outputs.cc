#include "client/cli/outputs.h"

#include "client/cli/io/tensor_files.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

absl::StatusOr<Format> ChooseFormat(const std::string& path, const Parameter& format) {
  if (format.given) return ParseFormat(format.text);
  if (path == "-") return Format::kTable;
  if (const std::optional<Format> implied = FormatOfExtension(path)) return *implied;
  return InvalidArgument("{} needs to end in .csv, .tsv, .json, .npy or .pb{}", path,
                         format.name.empty() ? "" : ", or to come with --format");
}

}  // namespace

absl::StatusOr<Destination> Outputs::Open(const Parameter& path, const Parameter& format) {
  const std::string name = path.given ? path.text : "-";
  ASSIGN_OR_RETURN(const Format chosen, ChooseFormat(name, format));
  ASSIGN_OR_RETURN(std::unique_ptr<Output> output, Output::Open(name));
  if (output->is_terminal() && (chosen == Format::kNpy || chosen == Format::kProto)) {
    return InvalidArgument("that format is binary, so it needs --output or a pipe");
  }
  for (const auto& earlier : outputs_) {
    if (output->SharesTargetWith(*earlier)) {
      return InvalidArgument("two results cannot both go to {}", Quoted(name));
    }
  }
  return Destination{outputs_.emplace_back(std::move(output)).get(), chosen};
}

absl::Status Outputs::Write(const Parameter& path, const Tensor& tensor, const Parameter& format) {
  ASSIGN_OR_RETURN(const Destination destination, Open(path, format));
  return WriteTensor(*destination.output, destination.format, tensor);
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

absl::Status Print(std::string_view text) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Output> output, Output::Open("-"));
  RETURN_IF_ERROR(output->Write(text));
  return output->Commit();
}

}  // namespace tensorops::cli
