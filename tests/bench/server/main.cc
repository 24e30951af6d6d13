// Measures the real server binary, on loopback.
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>

#include "tests/bench/server/measure.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

// Random, so that nothing on the way can compress it. Every batch has the same values.
const Tensor& BatchValues() {
  static const Tensor values = [] {
    std::mt19937 random(1);
    std::vector<float> floats(kBatchRows * kRowFloats);
    for (float& value : floats) value = std::normal_distribution<float>()(random);
    return Checked(Tensor::Vector<float>(floats).Reshape({kBatchRows, kRowFloats}));
  }();
  return values;
}

Tensor BatchKeys(int64_t first) {
  std::vector<int64_t> keys(kBatchRows);
  std::iota(keys.begin(), keys.end(), first);
  return Tensor::Vector<int64_t>(keys);
}

}  // namespace

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

Client Connect(const std::string& address) {
  return Checked(Client::Create({.addresses = {address}, .max_attempts = 1}));
}

void ImportTable(const Client& client, const std::string& name, int64_t rows) {
  const MapSpec spec{{DType::kInt64}, {DType::kFloat, {kRowFloats}}};
  ImportStream import = Checked(client.ImportMap({name, spec, /*replace=*/true}));
  for (int64_t first = 0; first < rows; first += kBatchRows) {
    Check(import.Write({BatchKeys(first), BatchValues()}));
  }
  Checked(import.Commit());
}

void VerifyTable(const Client& client, const std::string& name, int64_t rows) {
  if (Checked(client.TensorMapSize(name)) != rows ||
      Checked(client.BatchLookup(name, BatchKeys(rows - kBatchRows))).values != BatchValues()) {
    throw std::runtime_error("the table " + name + " is not what was imported");
  }
}

}  // namespace tensorops::bench

int main(int argc, char** argv) {
  namespace bench = tensorops::bench;
  tensorops::wire::TuneProcessForGrpc();
  if (argc == 5 && std::string_view(argv[1]) == "churn") {
    bench::Churn(argv[2], std::stod(argv[3]), std::string_view(argv[4]) == "true");
    return 0;
  }
  const std::pair<std::string_view, std::function<void()>> parts[] = {
      {"durable", [] { bench::MeasureDurability(1'000'000); }},
      {"durable-10m", [] { bench::MeasureDurability(10'000'000); }},
      {"replace", bench::MeasureReplacements},
      {"refresh", bench::MeasureLookupsDuringImport},
      {"overload", bench::MeasureOverload}};
  int ran = 0;
  for (const auto& [name, measure] : parts) {
    if (argc > 1 && std::find(argv + 1, argv + argc, name) == argv + argc) continue;
    measure();
    std::fflush(stdout);
    ++ran;
  }
  if (ran != 0) return 0;
  std::fputs("usage: server_bench [durable] [durable-10m] [replace] [refresh] [overload]\n",
             stderr);
  return 2;
}
