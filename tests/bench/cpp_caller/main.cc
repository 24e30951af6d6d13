// Makes a call again and again by the C++ client, and prints the median seconds.
//
// Usage: cpp_caller ADDRESS run|write|import|erase REQUEST_FILE OUTPUT_FILE SECONDS LEAST_CALLS
//
// The file has a RunPipelineRequest. `run` saves the bytes of the output "y". The others take the
// request's name for a map's, and store its inputs "keys" and "values" there, or erase them.

#include <absl/time/clock.h>

#include <algorithm>
#include <fstream>

#include "core/base/status.h"
#include "core/tensor/packed_strings.h"
#include "tensorops/client.h"
#include "tensorops/tuning.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops {
namespace {

// Gives "y", or nothing for a call that stores.
absl::StatusOr<Tensor> Call(const Client& client, std::string_view kind, const std::string& name,
                            const ByName<Tensor>& inputs) {
  if (kind == "run") {
    ASSIGN_OR_RETURN(const PipelineResult result, client.RunPipeline(name, inputs));
    return result.outputs.at("y");
  }
  const MapEntries entries = {inputs.at("keys"), inputs.at("values")};
  if (kind == "write") {
    RETURN_IF_ERROR(client.BatchInsert(name, entries.keys, entries.values));
    return Tensor();
  }
  if (kind == "erase") {
    RETURN_IF_ERROR(client.BatchErase(name, entries.keys).status());
    return Tensor();
  }
  const MapSpec spec = {{entries.keys.dtype()},
                        {entries.values.dtype(), {entries.values.shape()[1]}}};
  ASSIGN_OR_RETURN(ImportStream stream, client.ImportMap({name, spec, true}));
  RETURN_IF_ERROR(stream.Write(entries));
  RETURN_IF_ERROR(stream.Commit().status());
  return Tensor();
}

absl::Status Run(std::span<char*> arguments) {
  const auto request = std::make_shared<v1::RunPipelineRequest>();
  std::ifstream file(arguments[3]);
  if (!request->ParseFromIstream(&file)) return InvalidArgument("{} is no request", arguments[3]);
  wire::TensorDecoder decoder(request, wire::ShortLists::kRefuse);
  ByName<Tensor> inputs;
  for (const auto& [name, message] : request->inputs()) {
    ASSIGN_OR_RETURN(inputs[name], decoder.Decode(name, message));
  }
  ASSIGN_OR_RETURN(const Client client, Client::Create({.addresses = {arguments[1]}}));
  const auto call = [&] { return Call(client, arguments[2], request->pipeline_name(), inputs); };
  // The first call connects.
  ASSIGN_OR_RETURN(Tensor output, call());
  const absl::Time end = absl::Now() + absl::Seconds(std::stod(arguments[5]));
  std::vector<absl::Duration> elapsed;
  while (absl::Now() < end || elapsed.size() < std::stoul(arguments[6])) {
    if (arguments[2] == std::string_view("erase")) {
      RETURN_IF_ERROR(Call(client, "import", request->pipeline_name(), inputs).status());
    }
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(output, call());
    elapsed.push_back(absl::Now() - start);
  }
  std::ranges::sort(elapsed);
  fmt::print("{}\n", absl::ToDoubleSeconds(elapsed[elapsed.size() / 2]));

  std::string strings;
  if (output.dtype() == DType::kString) AppendStrings(strings, output.values<std::string_view>());
  std::ofstream(arguments[4]) << (output.dtype() == DType::kString ? strings : output.bytes());
  return absl::OkStatus();
}

}  // namespace
}  // namespace tensorops

int main(int argc, char** argv) {
  tensorops::TuneGrpcForSmallCalls();
  const absl::Status status =
      argc == 7 ? tensorops::Run({argv, 7}) : absl::InvalidArgumentError("it takes 6 arguments");
  if (!status.ok()) fmt::print(stderr, "{}\n", tensorops::MessageOf(status));
  return status.ok() ? 0 : 1;
}
