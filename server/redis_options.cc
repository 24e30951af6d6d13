#include "server/redis_options.h"

#include <spdlog/spdlog.h>

#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/redis/tls.h"
#include "server/config/text_file.h"

namespace tensorops::server {
namespace {

// A lease has to outlast a few exchanges that run into the timeout.
constexpr int kTimeoutsInALease = 4;

// A secret often ends with a line break that nobody meant to be part of it.
std::string WithoutLineEnd(std::string text) {
  text.erase(text.find_last_not_of("\r\n") + 1);
  return text;
}

// What some files hold together, as of each time that it is asked. Once they have been sound, a
// file that is spoilt or half written leaves the last value in force. Thread-safe.
template <typename Value>
class RotatedFiles {
 public:
  using Parser = absl::StatusOr<Value> (*)(const std::string&);

  // `name` is for messages.
  RotatedFiles(std::string name, std::vector<std::string> paths, Parser parse)
      : name_(std::move(name)), paths_(std::move(paths)), parse_(parse) {
    Lock lock(mutex_);
    first_reading_ = Read(JoinedText());
  }

  const absl::Status& first_reading() const { return first_reading_; }

  Value Current() {
    Lock lock(mutex_);
    if (std::optional<std::string> text = JoinedText(); text != text_) {
      if (const absl::Status status = Read(std::move(text)); status.ok()) {
        spdlog::info("read {} again", name_);
      } else {
        spdlog::error("{}; keeping what it held before", MessageOf(status));
      }
    }
    return value_;
  }

 private:
  std::optional<std::string> JoinedText() const {
    std::string joined;
    for (const std::string& path : paths_) {
      const std::optional<std::string> text = ReadTextFile(path);
      if (!text) return std::nullopt;
      joined += *text + "\n";
    }
    return joined;
  }

  absl::Status Read(std::optional<std::string> text) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    text_ = std::move(text);
    if (!text_) return InvalidArgument("cannot read {}", name_);
    absl::StatusOr<Value> value = parse_(*text_);
    if (!value.ok()) return InvalidArgument("{} {}", name_, MessageOf(value.status()));
    value_ = *std::move(value);
    return absl::OkStatus();
  }

  const std::string name_;
  const std::vector<std::string> paths_;
  const Parser parse_;
  absl::Status first_reading_;
  Mutex mutex_;
  std::optional<std::string> text_ ABSL_GUARDED_BY(mutex_);
  Value value_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::string> PasswordIn(const std::string& text) {
  std::string password = WithoutLineEnd(text);
  if (password.empty() || password.find_first_of(std::string{'\n', '\0'}) != std::string::npos) {
    return InvalidArgument("needs to hold one line of UTF-8 text");
  }
  return password;
}

// As when Kubernetes mounts a Secret that lacks the key.
bool IsAbsentFromItsDirectory(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() ==
             std::filesystem::file_type::not_found &&
         std::filesystem::is_directory(path.parent_path(), ignored);
}

// The password is not a flag, because any user of the machine can read a command line.
absl::StatusOr<decltype(RedisOptions::password)> RedisPassword(const std::string& path) {
  if (path.empty()) {
    const char* const variable = std::getenv("TENSOROPS_REDIS_PASSWORD");
    return [password = WithoutLineEnd(variable == nullptr ? "" : variable)] { return password; };
  }
  const auto file = std::make_shared<RotatedFiles<std::string>>("--redis-password-file " + path,
                                                                std::vector{path}, PasswordIn);
  if (!file->first_reading().ok()) {
    if (!IsAbsentFromItsDirectory(path)) return file->first_reading();
    spdlog::warn("{}; going without a password until it exists", MessageOf(file->first_reading()));
  }
  return [file] { return file->Current(); };
}

absl::StatusOr<decltype(RedisOptions::authorities)> RedisAuthorities(const redis::Url& url,
                                                                     const std::string& path) {
  using Shared = std::shared_ptr<const redis::Authorities>;
  if (!url.tls) {
    if (path.empty()) return RedisOptions().authorities;
    return InvalidArgument("--redis-ca-cert is for TLS, so --store needs to start with rediss://");
  }
  if (path.empty()) {
    ASSIGN_OR_RETURN(const Shared system, redis::Authorities::OfSystem());
    return [system] { return system; };
  }
  const auto file = std::make_shared<RotatedFiles<Shared>>(
      "--redis-ca-cert " + path, std::vector{path},
      [](const std::string& text) { return redis::Authorities::FromPem(text); });
  RETURN_IF_ERROR(file->first_reading());
  return [file] { return file->Current(); };
}

absl::StatusOr<decltype(RedisOptions::certificate)> RedisCertificate(const redis::Url& url,
                                                                     const Config& config) {
  if (config.redis_client_cert.empty()) return RedisOptions().certificate;
  if (!url.tls) {
    return InvalidArgument(
        "--redis-client-cert is for TLS, so --store needs to start with rediss://");
  }
  const auto files =
      std::make_shared<RotatedFiles<std::shared_ptr<const redis::ClientCertificate>>>(
          fmt::format("--redis-client-cert {} with --redis-client-key {}", config.redis_client_cert,
                      config.redis_client_key),
          std::vector{config.redis_client_cert, config.redis_client_key},
          [](const std::string& text) { return redis::ClientCertificate::FromPem(text); });
  RETURN_IF_ERROR(files->first_reading());
  return [files] { return files->Current(); };
}

}  // namespace

absl::StatusOr<RedisOptions> RedisOptionsOf(const Config& config) {
  const absl::StatusOr<redis::Url> url = redis::Url::Parse(config.store);
  RETURN_IF_ERROR(WithContext("--store", url.status()));
  ASSIGN_OR_RETURN(auto password, RedisPassword(config.redis_password_file));
  ASSIGN_OR_RETURN(auto authorities, RedisAuthorities(*url, config.redis_ca_cert));
  ASSIGN_OR_RETURN(auto certificate, RedisCertificate(*url, config));
  const auto timeout = std::chrono::round<std::chrono::milliseconds>(config.redis_timeout);
  RedisOptions options{{.address = url->address,
                        .user = url->user,
                        .password = std::move(password),
                        .authorities = std::move(authorities),
                        .certificate = std::move(certificate),
                        .allow_plaintext_password = config.allow_plaintext_tokens,
                        .allow_volatile = config.redis_allow_volatile,
                        .timeout = timeout,
                        .warn = [](const std::string& text) { spdlog::warn("{}", text); }}};
  options.lease = kTimeoutsInALease * timeout;
  options.staged_timeout = std::chrono::round<std::chrono::milliseconds>(config.staged_timeout);
  options.sync_writes = config.sync_writes;
  options.max_maps = config.max_maps;
  options.max_bytes = config.max_map_bytes;
  return options;
}

}  // namespace tensorops::server
