// Bucketizes some prices, and looks up a row for each bucket in a map that it loads and removes.

#include <iostream>

#include "tensorops/client.h"

namespace {

using tensorops::Client;
using tensorops::DType;
using tensorops::Tensor;

absl::StatusOr<tensorops::MapInfo> LoadDiscounts(const Client& client) {
  auto stream = client.ImportMap({.map_name = "quickstart.discounts",
                                  .spec = {{.key = {DType::kInt32}, .value = {DType::kFloat}}}});
  if (!stream.ok()) return stream.status();
  const absl::Status written = stream->Write(
      {.keys = Tensor::Vector<int32_t>({1, 2}), .values = Tensor::Vector({0.05f, 0.2f})});
  if (!written.ok()) return written;
  return stream->Commit();
}

absl::Status Run(const char* address) {
  const auto client = Client::Create({.addresses = {address}});
  if (!client.ok()) return client.status();

  // This call runs while the map loads.
  const Tensor prices = Tensor::Vector({4.5f, 19.0f, 250.0f});
  const tensorops::Future<Tensor> pending = client->async().Bucketize(prices, {10, 100});
  const auto map = LoadDiscounts(*client);
  if (!map.ok()) return map.status();

  const absl::StatusOr<Tensor> buckets = pending.Get();
  if (!buckets.ok()) return buckets.status();
  const auto discounts =
      client->BatchLookup(map->name, *buckets, {.default_value = Tensor::Scalar(0.0f)});
  if (!discounts.ok()) return discounts.status();
  for (size_t i = 0; i < prices.size(); ++i) {
    std::cout << prices.values<float>()[i] << ": " << discounts->values.values<float>()[i] << '\n';
  }
  return client->DeleteMap(map->name, map->map_id);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "Usage: tensorops-quickstart HOST:PORT\n";
    return 2;
  }
  const absl::Status status = Run(argv[1]);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
