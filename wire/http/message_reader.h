#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorops::http {

// A request or a response, as far as it has been read.
struct Message {
  // The value of the first header with this name, in any case.
  std::optional<std::string_view> Header(std::string_view name) const;

  // Of a request.
  std::string method;
  std::string target;
  // Of a response.
  int status = 0;

  std::vector<std::pair<std::string, std::string>> headers;
  std::optional<uint64_t> content_length;
  // Whether another message may follow on the connection.
  bool keeps_alive = false;
  std::string body;
};

// Parses one message as its bytes arrive.
class MessageReader {
 public:
  enum class Kind { kRequest, kResponse };
  // Of the first line and the headers together.
  static constexpr size_t kMostHeadBytes = 16 << 10;

  static std::unique_ptr<MessageReader> Create(Kind kind);
  virtual ~MessageReader() = default;

  // Gives how many of the bytes it has used, which is none if it needs more at once. It stops at
  // the end of the head, and of the message. INVALID_ARGUMENT, or TOO_LARGE for the head.
  virtual absl::StatusOr<size_t> Take(std::string_view bytes) = 0;
  virtual bool has_head() const = 0;
  virtual bool is_complete() const = 0;

  Message message;
};

}  // namespace tensorops::http
