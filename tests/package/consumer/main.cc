// Fails unless the server at TENSOROPS_ADDRESS gives the right buckets.

#include <tensorops/client.h>
#include <tensorops/tuning.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace {

absl::Status Check(const char* address) {
  const auto client = tensorops::Client::Create({.addresses = {address}});
  if (!client.ok()) return client.status();
  const auto buckets = client->Bucketize(tensorops::Tensor::Vector({-5.f, 150.f}), {0, 10, 100});
  if (!buckets.ok()) return buckets.status();
  return std::ranges::equal(buckets->values<int32_t>(), std::vector{0, 3})
             ? absl::OkStatus()
             : absl::InternalError("wrong buckets");
}

}  // namespace

int main() {
  tensorops::TuneGrpcForSmallCalls();
  const char* const address = std::getenv("TENSOROPS_ADDRESS");
  const absl::Status status = Check(address != nullptr ? address : "");
  std::cout << "The client library's call: " << status << '\n';
  return status.ok() ? 0 : 1;
}
