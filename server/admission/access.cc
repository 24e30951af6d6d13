#include "server/admission/access.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/base/status.h"
#include "server/config/text_file.h"

namespace tensorops::server {
namespace {

std::array<unsigned char, SHA256_DIGEST_LENGTH> Digest(absl::string_view token) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

// With a client CA, the handshake has already refused everyone without a certificate.
Role RoleWithoutToken(const Config& config) {
  if (!config.tls.client_ca.empty()) return config.client_cert_role;
  return config.tokens.empty() ? Role::kReadWrite : Role::kNone;
}

}  // namespace

AccessControl::AccessControl(const Config& config)
    : path_(config.tokens), role_without_token_(RoleWithoutToken(config)) {}

absl::StatusOr<std::unique_ptr<AccessControl>> AccessControl::Create(const Config& config) {
  std::unique_ptr<AccessControl> access(new AccessControl(config));
  if (!config.tokens.empty()) {
    Lock lock(access->mutex_);
    ASSIGN_OR_RETURN(access->tokens_, access->ReadTokens());
    if (access->tokens_.empty()) {
      return InvalidArgument("the token file {} has no tokens", config.tokens);
    }
  }
  return access;
}

absl::StatusOr<std::vector<AccessControl::Token>> AccessControl::ReadTokens() const {
  const std::optional<std::string> text = ReadTextFile(path_);
  if (!text) return InvalidArgument("cannot read the token file {}", path_);
  std::vector<Token> tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
    ++number;
    const std::vector<absl::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0][0] == '#') continue;
    const Role role = RoleNamed(words[0]);
    if (role == Role::kNone || words.size() < 2 || (words.size() > 2 && words[2][0] != '#') ||
        !std::all_of(words[1].begin(), words[1].end(), absl::ascii_isgraph)) {
      return InvalidArgument(
          "{} line {} needs to be \"predict TOKEN\", \"read-only TOKEN\" or \"read-write TOKEN\", "
          "in plain ASCII",
          path_, number);
    }
    const Token token{Digest(words[1]), role};
    for (const Token& earlier : tokens) {
      if (earlier.digest == token.digest && earlier.role != token.role) {
        return InvalidArgument("{} line {} gives an earlier token a second role", path_, number);
      }
    }
    tokens.push_back(token);
  }
  return tokens;
}

void AccessControl::Reload() {
  if (path_.empty()) return;
  absl::StatusOr<std::vector<Token>> tokens = ReadTokens();
  if (!tokens.ok() && tokens.status() != last_reload_) {
    spdlog::error("keeping the present tokens: {}", MessageOf(tokens.status()));
  }
  last_reload_ = tokens.status();
  if (!tokens.ok()) return;
  {
    Lock lock(mutex_);
    if (*tokens == tokens_) return;
    tokens_ = *tokens;
  }
  if (tokens->empty()) return spdlog::warn("{} has no tokens, so all are revoked", path_);
  spdlog::info("loaded {} tokens from {}", tokens->size(), path_);
}

Role AccessControl::RoleOf(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view header(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return Role::kNone;
  const auto digest = Digest(absl::StripAsciiWhitespace(header.substr(kScheme.size())));
  int role = 0;
  ReaderLock lock(mutex_);
  for (const Token& token : tokens_) {
    const bool same = CRYPTO_memcmp(digest.data(), token.digest.data(), digest.size()) == 0;
    role |= static_cast<int>(same) * static_cast<int>(token.role);
  }
  return static_cast<Role>(role);
}

absl::StatusOr<Role> AccessControl::Check(Role needed,
                                          std::optional<std::string_view> authorization) const {
  if (needed == Role::kNone) return needed;
  const bool by_token = authorization && !path_.empty();
  const Role role = by_token ? RoleOf(*authorization) : role_without_token_;
  if (role >= needed) return role;
  if (role != Role::kNone) {
    return Error(absl::StatusCode::kPermissionDenied,
                 "this call needs the role {}, but yours is {}", NameOfRole(needed),
                 NameOfRole(role));
  }
  return absl::UnauthenticatedError(
      by_token ? "the bearer token is not valid"
               : "this server needs the header or metadata \"authorization: Bearer TOKEN\"");
}

}  // namespace tensorops::server
