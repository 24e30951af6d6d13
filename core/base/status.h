#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

#include "tensorops/reason.h"

#define RETURN_IF_ERROR(expression)                                                        \
  do {                                                                                     \
    if (absl::Status macro_status = (expression); !macro_status.ok()) return macro_status; \
  } while (false)

#define TENSOROPS_PASTE_EXPANDED(left, right) left##right
#define TENSOROPS_PASTE(left, right) TENSOROPS_PASTE_EXPANDED(left, right)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TENSOROPS_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                          \
  if (!result.ok()) return std::move(result).status();  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  TENSOROPS_ASSIGN_OR_RETURN(TENSOROPS_PASTE(macro_result_, __LINE__), target, __VA_ARGS__)

namespace tensorops {

// The name on the wire, such as "KEY_ABSENT". Empty for kUnspecified.
std::string_view ReasonName(Reason reason);
// The inverse. An unknown name gives kUnspecified.
Reason ReasonFromName(std::string_view name);

absl::Status MakeStatus(absl::StatusCode code, Reason reason, std::string_view message);
// With the code that errors.proto gives the reason.
absl::Status MakeStatus(Reason reason, std::string_view message);

template <typename... Args>
absl::Status Error(Reason reason, fmt::format_string<Args...> format, Args&&... args) {
  return MakeStatus(reason, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
absl::Status Error(absl::StatusCode code, fmt::format_string<Args...> format, Args&&... args) {
  return absl::Status(code, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
absl::Status InvalidArgument(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

// Debian's absl::string_view is not the standard one.
inline std::string_view MessageOf(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

// The same failure with "context: " before its message. OK stays OK.
absl::Status WithContext(std::string_view context, const absl::Status& status);

// A caller's bytes as short, quoted, printable ASCII that is safe in an error or a log line.
std::string Quoted(std::string_view text);

}  // namespace tensorops
