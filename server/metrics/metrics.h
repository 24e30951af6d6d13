#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <memory>
#include <string>
#include <string_view>

#include "server/calls/backend.h"

namespace tensorops::server {

// What one call did.
struct CallRecord {
  absl::Status status;
  std::chrono::nanoseconds total{};
  // Waiting for a thread.
  std::chrono::nanoseconds queue{};
  // In the handler.
  std::chrono::nanoseconds compute{};
  size_t received_bytes = 0;
  size_t sent_bytes = 0;
};

// The series of one method. Thread-safe.
class MethodMetrics {
 public:
  virtual ~MethodMetrics() = default;
  virtual void Begin() = 0;
  virtual void End(const CallRecord& record) = 0;
};

// All that docs/operations.md lists. No label holds a caller's text, but for the names of maps
// and pipelines, whose characters and number are limited.
class Metrics {
 public:
  explicit Metrics(Backend& backend);
  ~Metrics();

  // For start-up. The result lives as long as this does.
  MethodMetrics& ForMethod(const std::string& name);

  // In Prometheus's text format. Thread-safe.
  std::string Render() const;

 private:
  struct State;
  Backend& backend_;
  const std::unique_ptr<State> state_;
};

}  // namespace tensorops::server
