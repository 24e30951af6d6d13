#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/mutex.h"
#include "server/config/config.h"

namespace tensorops::server {

// Decides who may call what. Thread-safe. No error or log line holds any part of a token.
class AccessControl {
 public:
  // Fails if the token file is unreadable, malformed or without tokens.
  static absl::StatusOr<std::unique_ptr<AccessControl>> Create(const Config& config);

  // `authorization` is the call's metadata of that name. UNAUTHENTICATED or PERMISSION_DENIED.
  // Gives the caller's role, unless none is needed.
  absl::StatusOr<Role> Check(Role needed, std::optional<std::string_view> authorization) const;

  // Takes up a changed token file, even one without tokens. A bad one is logged, and the present
  // tokens stay. One thread.
  void Reload();

 private:
  // Comparing digests takes the same time whatever a token's length and wherever it differs.
  struct Token {
    std::array<unsigned char, 32> digest;
    Role role;

    friend bool operator==(const Token&, const Token&) = default;
  };

  explicit AccessControl(const Config& config);
  absl::StatusOr<std::vector<Token>> ReadTokens() const;
  Role RoleOf(std::string_view authorization) const;

  const std::string path_;
  const Role role_without_token_;
  absl::Status last_reload_;

  mutable SharedMutex mutex_;
  std::vector<Token> tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
