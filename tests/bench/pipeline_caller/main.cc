// Makes the call in a RunPipelineRequest's file again and again, by the C++ client. It prints the
// median seconds, and writes the bytes of the output "y".
//
// Usage: pipeline_caller ADDRESS REQUEST_FILE OUTPUT_FILE SECONDS LEAST_CALLS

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

absl::Status Run(std::span<char*> arguments) {
  const auto request = std::make_shared<v1::RunPipelineRequest>();
  std::ifstream file(arguments[2]);
  if (!request->ParseFromIstream(&file)) return InvalidArgument("{} is no request", arguments[2]);
  wire::TensorDecoder decoder(request, wire::ShortLists::kRefuse);
  ByName<Tensor> inputs;
  for (const auto& [name, message] : request->inputs()) {
    ASSIGN_OR_RETURN(inputs[name], decoder.Decode(name, message));
  }
  ASSIGN_OR_RETURN(const Client client, Client::Create({.addresses = {arguments[1]}}));
  // The first call connects.
  ASSIGN_OR_RETURN(PipelineResult result, client.RunPipeline(request->pipeline_name(), inputs));
  const absl::Time end = absl::Now() + absl::Seconds(std::stod(arguments[4]));
  std::vector<absl::Duration> elapsed;
  while (absl::Now() < end || elapsed.size() < std::stoul(arguments[5])) {
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(result, client.RunPipeline(request->pipeline_name(), inputs));
    elapsed.push_back(absl::Now() - start);
  }
  std::ranges::sort(elapsed);
  fmt::print("{}\n", absl::ToDoubleSeconds(elapsed[elapsed.size() / 2]));

  const Tensor& output = result.outputs.at("y");
  std::string strings;
  if (output.dtype() == DType::kString) AppendStrings(strings, output.values<std::string_view>());
  std::ofstream(arguments[3]) << (output.dtype() == DType::kString ? strings : output.bytes());
  return absl::OkStatus();
}

}  // namespace
}  // namespace tensorops

int main(int argc, char** argv) {
  tensorops::TuneGrpcForSmallCalls();
  const absl::Status status =
      argc == 6 ? tensorops::Run({argv, 6}) : absl::InvalidArgumentError("it takes 5 arguments");
  if (!status.ok()) fmt::print(stderr, "{}\n", tensorops::MessageOf(status));
  return status.ok() ? 0 : 1;
}
