#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "core/base/status.h"
#include "tensorops/client.h"

// What the server benchmarks share.
namespace tensorops::bench {

using Clock = std::chrono::steady_clock;

constexpr int64_t kRowFloats = 64;
constexpr int64_t kRowBytes = sizeof(int64_t) + kRowFloats * sizeof(float);
constexpr int64_t kBatchRows = 4'000;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double Quantile(std::vector<double> samples, double fraction) {
  std::sort(samples.begin(), samples.end());
  return samples.at(static_cast<size_t>(fraction * static_cast<double>(samples.size())));
}

// Throws, which ends the benchmark with the cause.
void Check(const absl::Status& status);
template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

Client Connect(const std::string& address);

// Creates or replaces a table of the keys below `rows`, a multiple of kBatchRows.
void ImportTable(const Client& client, const std::string& name, int64_t rows);
// Checks the table's size and its last rows.
void VerifyTable(const Client& client, const std::string& name, int64_t rows);

void MeasureDurability(int64_t rows);
void MeasureReplacements();
void MeasureLookupsDuringImport();
void MeasureOverload();

// The other process of MeasureLookupsDuringImport. For `seconds` it replaces a table again and
// again, and, if `grow` is set, also inserts into each version and deletes it.
void Churn(const std::string& address, double seconds, bool grow);

}  // namespace tensorops::bench
