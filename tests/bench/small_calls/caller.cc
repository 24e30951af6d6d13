// Makes blocking Bucketize calls of 64 floats for some seconds, and checks each answer. It prints
// how many it made, and the CPU seconds that they cost this process.
//
// Usage: caller ADDRESS SECONDS tuned|untuned

#include <absl/synchronization/mutex.h>
#include <tensorops/client.h>
#if __has_include(<tensorops/tuning.h>)
#include <tensorops/tuning.h>
#else
namespace tensorops {
void TuneGrpcForSmallCalls() {}
}  // namespace tensorops
#endif

#include <algorithm>
#include <chrono>
#include <ctime>
#include <iostream>
#include <string>
#include <vector>

namespace {

absl::Status Run(const std::string& address, std::chrono::duration<double> duration) {
  const auto client = tensorops::Client::Create({.addresses = {address}});
  if (!client.ok()) return client.status();
  std::vector<float> values;
  std::vector<int32_t> expected;
  for (int i = 0; i < 64; ++i) {
    expected.push_back(i % 11);
    values.push_back(static_cast<float>(i % 11) + 0.5f);
  }
  const auto input = tensorops::Tensor::Vector<float>(values);
  const std::vector<float> boundaries = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  const auto call = [&]() -> absl::Status {
    const auto buckets = client->Bucketize(input, boundaries);
    if (!buckets.ok()) return buckets.status();
    if (std::ranges::equal(buckets->values<int32_t>(), expected)) return absl::OkStatus();
    return absl::InternalError("wrong buckets");
  };

  // The first call connects.
  absl::Status status = call();
  const std::clock_t start = std::clock();
  const auto end = std::chrono::steady_clock::now() + duration;
  size_t calls = 0;
  for (; status.ok() && std::chrono::steady_clock::now() < end; ++calls) status = call();
  std::cout << calls << ' ' << static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC << '\n';
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 3) {
    std::cerr << "Usage: caller ADDRESS SECONDS tuned|untuned\n";
    return 2;
  }
  if (arguments[2] == "tuned") {
    tensorops::TuneGrpcForSmallCalls();
    // Debian's Abseil otherwise records every lock that gRPC takes.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  }
  const absl::Status status =
      Run(arguments[0], std::chrono::duration<double>(std::stod(arguments[1])));
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
