#pragma once

#include <future>
#include <map>
#include <string>
#include <string_view>
#include <thread>

#include "server/admission/admission.h"
#include "server/calls/placement.h"
#include "server/executor/slow_calls.h"
#include "server/executor/task_queue.h"
#include "server/metrics/metrics.h"

namespace tensorops::server {

// What the calls of every transport share: the methods, admission, and the threads. Reads and
// writes have threads of their own, so a store that takes no writes still serves reads.
// Thread-safe. It must outlive its ServedCalls.
class Executor {
 public:
  struct Route {
    // Null if there is no such method.
    const Method* method;
    MethodMetrics* metrics;
  };

  Executor(Backend& backend, const Methods& methods, const AccessControl& access, Metrics& metrics);
  ~Executor();

  Backend& backend() { return backend_; }
  Admission& admission() { return admission_; }
  SlowCallLog& slow_calls() { return slow_calls_; }
  // `path` is as Method::path() gives it.
  const Route& Find(std::string_view path) const;
  // Null for the inline placements.
  TaskQueue* QueueFor(Placement placement);

 private:
  void SweepRegions(std::future<void> stopped);

  Backend& backend_;
  const Config& config_;
  std::map<std::string, Route, std::less<>> routes_;
  const Route unknown_;
  Admission admission_;
  SlowCallLog slow_calls_;

  ThreadPool remote_read_threads_;
  ThreadPool write_threads_;
  ThreadPool export_threads_;
  ThreadPool import_threads_;
  TaskQueue compute_{backend_.compute, {.heeds_deadlines = true}};
  // A store that has fallen silent must leave slots for the calls that do not need it.
  TaskQueue remote_reads_{
      remote_read_threads_,
      {.heeds_deadlines = true, .most_tasks = DivideRoundingUp(3 * config_.max_inflight_calls, 4)}};
  TaskQueue writes_{write_threads_, {.heeds_deadlines = config_.has_remote_store()}};
  TaskQueue exports_{export_threads_, {}};
  TaskQueue imports_{import_threads_, {}};

  std::promise<void> stop_;
  std::thread region_sweeper_;
};

}  // namespace tensorops::server
