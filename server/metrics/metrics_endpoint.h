#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/metrics/metrics.h"

struct mg_context;

namespace tensorops::server {

// Answers GET /metrics over HTTP, on threads of its own, until it is destroyed.
class MetricsEndpoint {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const std::string& address,
                                                                const Metrics& metrics);
  ~MetricsEndpoint();

  // With the port that was bound.
  const std::string& address() const { return address_; }

 private:
  MetricsEndpoint(mg_context* context, std::string address)
      : context_(context), address_(std::move(address)) {}

  mg_context* const context_;
  const std::string address_;
};

}  // namespace tensorops::server
