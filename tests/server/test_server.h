#pragma once

#include <fmt/format.h>

#include "core/base/bytes.h"
#include "tensorops/client.h"
#include "tests/server/raw_call.h"
#include "tests/support/server_process.h"
#include "tests/support/tables.h"

namespace tensorops {

using Code = absl::StatusCode;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr char kBucketize[] = "OpService/Bucketize";
constexpr char kHealthCheck[] = "grpc.health.v1.Health/Check";

// The real server, with both ways of calling it.
class TestServer : public ServerProcess {
 public:
  using ServerProcess::ServerProcess;

  // It never retries, so that tests see each refusal.
  Client Connect(ClientOptions options = {}) const {
    options.addresses = {address()};
    options.max_attempts = 1;
    return Must(Client::Create(options));
  }

  absl::StatusOr<std::string> Call(const std::string& method, const std::string& text,
                                   const RawOptions& options = {}) const {
    return CallWithText(address(), method, text, options);
  }

  // Calls are counted just after their clients hear of the end.
  bool Reaches(const std::string& series, double value) const {
    return Eventually([&] { return Metric("tensorops_" + series) == value; });
  }
  bool HasInFlight(const std::string& method, int calls) const {
    return Reaches(fmt::format("calls_in_flight{{method=\"{}\"}}", method), calls);
  }
  bool HasCounted(const std::string& method, const std::string& status, int calls) const {
    return Reaches(fmt::format("calls_total{{method=\"{}\",status=\"{}\"}}", method, status),
                   calls);
  }
};

// Creates or replaces a table whose every element is `value`.
inline absl::StatusOr<MapInfo> LoadTable(const Client& client, const std::string& name,
                                         int64_t rows, int64_t width, float value) {
  ASSIGN_OR_RETURN(ImportStream import, client.ImportMap({name, FloatRows(width), true}));
  for (int64_t first = 0; first < rows; first += 1000) {
    RETURN_IF_ERROR(
        import.Write(Filled(first, std::min<int64_t>(1000, rows - first), width, value)));
  }
  return import.Commit();
}

inline size_t ExportedRows(const Client& client, const std::string& name) {
  ExportStream stream = Must(client.ExportMap(name));
  size_t rows = 0;
  while (const auto entries = Must(stream.Next())) rows += entries->keys.size();
  return rows;
}

// A few bytes that make the server work on `elements` floats.
inline std::string PaddedBucketize(int64_t elements) {
  return fmt::format(
      "input {{ dtype: DT_FLOAT float_val: 1 tensor_shape {{ dim {{ size: {} }} }} }} boundaries: "
      "0",
      elements);
}

}  // namespace tensorops
