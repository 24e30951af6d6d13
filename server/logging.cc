#include "server/logging.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink.h>
#include <absl/log/log_sink_registry.h>
#include <absl/strings/ascii.h>
#include <absl/time/time.h>
#include <pthread.h>
#include <spdlog/sinks/sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace tensorops::server {
namespace {

std::string FormatLine(const spdlog::details::log_msg& record, bool json) {
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time), absl::UTCTimeZone());
  const auto level = spdlog::level::to_string_view(record.level);
  std::string message(record.payload.begin(), record.payload.end());
  if (json) {
    const std::string quoted =
        nlohmann::json(message).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
    return fmt::format(R"({{"time":"{}","level":"{}","message":{}}})", time, level, quoted) + '\n';
  }
  std::replace_if(message.begin(), message.end(), absl::ascii_iscntrl, ' ');
  return fmt::format("{} {} {}\n", time, level, message);
}

// Writes to standard error on a thread of its own, since whoever reads that can stall. A caller
// still waits a moment for its line, which spdlog's asynchronous logger would not do, so that the
// last words before a crash get out. Lines past the backlog are dropped, and counted in the log.
class BoundedWaitSink final : public spdlog::sinks::sink {
 public:
  // The sink lasts as long as the process, since its thread may be stuck.
  static std::shared_ptr<BoundedWaitSink> Start(bool json) {
    const auto sink = std::make_shared<BoundedWaitSink>(json);
    std::thread([sink] { sink->WriteForever(); }).detach();
    return sink;
  }

  explicit BoundedWaitSink(bool json) : json_(json) {}

  void log(const spdlog::details::log_msg& record) override {
    const std::string line = FormatLine(record, json_);
    std::unique_lock lock(mutex_);
    if (backlog_.size() > kMostBacklogBytes) {
      ++dropped_;
      return;
    }
    backlog_ += line;
    const size_t number = ++queued_;
    changed_.notify_all();
    if (!stalled_)
      stalled_ = !changed_.wait_for(lock, kMostWait, [&] { return written_ >= number; });
  }

  void flush() override {}
  void set_pattern(const std::string&) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter>) override {}

 private:
  static constexpr size_t kMostBacklogBytes = kMiB;
  static constexpr std::chrono::milliseconds kMostWait{100};

  [[noreturn]] void WriteForever() {
    pthread_setname_np(pthread_self(), "log");
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !backlog_.empty(); });
      std::string lines = std::exchange(backlog_, {});
      if (dropped_ != 0) {
        const std::string notice = fmt::format("dropped {} lines while standard error was stalled",
                                               std::exchange(dropped_, 0));
        lines += FormatLine({"", spdlog::level::warn, notice}, json_);
      }
      const size_t number = queued_;
      lock.unlock();
      // This bypasses stdio, whose lock an exit would wait for.
      for (std::string_view rest = lines; !rest.empty();) {
        const ssize_t count = write(STDERR_FILENO, rest.data(), rest.size());
        if (count <= 0) break;
        rest.remove_prefix(static_cast<size_t>(count));
      }
      lock.lock();
      written_ = number;
      if (backlog_.empty()) stalled_ = false;
      changed_.notify_all();
    }
  }

  const bool json_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string backlog_;
  // Counts of lines.
  size_t queued_ = 0;
  size_t written_ = 0;
  size_t dropped_ = 0;
  // From when a caller gives up until the thread has caught up. No one waits meanwhile.
  bool stalled_ = false;
};

// gRPC and Protobuf log through Abseil, which would write to standard error itself.
void CaptureLibraryLogs() {
  struct Forwarder final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      // Protobuf would report each malformed request, which its caller hears about anyway.
      const bool quiet = entry.log_severity() == absl::LogSeverity::kInfo ||
                         entry.source_basename() == "wire_format_lite.cc";
      spdlog::log(quiet ? spdlog::level::debug : spdlog::level::warn, "grpc: {}",
                  std::string(entry.text_message()));
    }
  };
  static auto* const forwarder = new Forwarder;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(forwarder);
}

}  // namespace

void ConfigureLogging(const Config& config) {
  const auto logger = std::make_shared<spdlog::logger>(
      "tensorops", BoundedWaitSink::Start(config.log_format == "json"));
  logger->set_level(spdlog::level::from_str(config.log_level));
  spdlog::set_default_logger(logger);
  CaptureLibraryLogs();
}

}  // namespace tensorops::server
