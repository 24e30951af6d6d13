#include "server/logging.h"

#include <absl/time/time.h>
#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <nlohmann/json.hpp>

#include <iterator>
#include <memory>

#if GOOGLE_PROTOBUF_VERSION < 4022000
#include <google/protobuf/stubs/logging.h>
#endif

namespace tensorops::server {
namespace {

class LineFormatter final : public spdlog::formatter {
 public:
  explicit LineFormatter(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& record, spdlog::memory_buf_t& line) override {
    const std::string time = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time),
                                              absl::UTCTimeZone());
    const auto level = spdlog::level::to_string_view(record.level);
    const std::string message(record.payload.begin(), record.payload.end());
    const auto out = std::back_inserter(line);
    if (json_) {
      const std::string quoted =
          nlohmann::json(message).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
      fmt::format_to(out, R"({{"time":"{}","level":"{}","message":{}}})", time, level, quoted);
    } else {
      fmt::format_to(out, "{} {} ", time, level);
      for (const char c : message) line.push_back(std::iscntrl(static_cast<uint8_t>(c)) ? ' ' : c);
    }
    line.push_back('\n');
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<LineFormatter>(json_);
  }

 private:
  const bool json_;
};

// Later releases of both libraries log through Abseil, and have dropped these hooks.
void CaptureLibraryLogs() {
#if GOOGLE_PROTOBUF_VERSION < 4022000
  gpr_set_log_function(
      [](gpr_log_func_args* record) { spdlog::warn("grpc: {}", record->message); });
  // Protobuf would report each malformed request, which its caller hears about anyway.
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& message) {
        const bool fatal = level == google::protobuf::LOGLEVEL_FATAL;
        spdlog::log(fatal ? spdlog::level::err : spdlog::level::debug, "protobuf: {}", message);
      });
#endif
}

}  // namespace

void ConfigureLogging(const Config& config) {
  const std::shared_ptr<spdlog::logger> logger = spdlog::stderr_logger_mt("tensorops");
  logger->set_formatter(std::make_unique<LineFormatter>(config.log_format == "json"));
  logger->set_level(spdlog::level::from_str(config.log_level));
  spdlog::set_default_logger(logger);
  CaptureLibraryLogs();
}

}  // namespace tensorops::server
