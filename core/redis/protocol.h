#pragma once

#include <hiredis/hiredis.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tensorops::redis {

constexpr size_t kSlotCount = 16384;
// For a command that is sent to a chosen node.
constexpr uint16_t kAnySlot = 0;

// One command, encoded as it grows. hiredis's own encoder would print each length with snprintf.
class Command {
 public:
  // Is shown an element of the reply, with its index.
  using Sink = std::function<void(size_t, const redisReply&)>;

  // `slot` is that of the command's one key.
  Command(std::initializer_list<std::string_view> arguments, uint16_t slot) : slot_(slot) {
    for (const std::string_view argument : arguments) Add(argument);
  }

  uint16_t slot() const { return slot_; }

  // Has the strings of the reply, which is a flat array, go to `sink` as they are parsed. That
  // saves two allocations and a copy for each. Their elements in the reply are null.
  void set_sink(Sink sink) { sink_ = std::move(sink); }
  const Sink* sink() const { return sink_ ? &sink_ : nullptr; }

  // For `count` more arguments of about `bytes_each`.
  void Reserve(size_t count, size_t bytes_each) {
    arguments_.reserve(arguments_.size() + count * (bytes_each + 16));
  }

  // One argument, from one part or two.
  void Add(std::string_view head, std::string_view tail = {}) {
    ++count_;
    AppendHeader(arguments_, '$', head.size() + tail.size());
    arguments_.append(head).append(tail).append("\r\n");
  }

  void AppendTo(std::string& bytes) const {
    AppendHeader(bytes, '*', count_);
    bytes += arguments_;
  }

 private:
  static void AppendHeader(std::string& bytes, char kind, size_t number) {
    std::array<char, 24> text{kind};
    char* end = std::to_chars(&text[1], &text[21], number).ptr;
    *end++ = '\r';
    *end++ = '\n';
    bytes.append(text.data(), static_cast<size_t>(end - text.data()));
  }

  uint16_t slot_;
  size_t count_ = 0;
  std::string arguments_;
  Sink sink_;
};

struct ReplyDeleter {
  void operator()(redisReply* reply) const { freeReplyObject(reply); }
};
using Reply = std::unique_ptr<redisReply, ReplyDeleter>;

// These two give nothing for a reply of another type.
inline std::string_view TextOf(const redisReply& reply) { return {reply.str, reply.len}; }
inline std::span<const redisReply* const> ElementsOf(const redisReply& reply) {
  return {reply.element, reply.elements};
}

inline bool IsNil(const redisReply& reply) { return reply.type == REDIS_REPLY_NIL; }
inline bool IsError(const redisReply& reply) { return reply.type == REDIS_REPLY_ERROR; }

// The number that the text starts with, or zero.
inline uint64_t NumberIn(std::string_view text) {
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

// The value of a `name:value` line in the reply to INFO or CLUSTER INFO, or nothing.
inline std::string_view InfoField(const redisReply& reply, std::string_view name) {
  for (std::string_view rest = TextOf(reply); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find("\r\n"));
    if (line.starts_with(name) && line.substr(name.size()).starts_with(':')) {
      return line.substr(name.size() + 1);
    }
    rest.remove_prefix(std::min(rest.size(), line.size() + 2));
  }
  return {};
}

}  // namespace tensorops::redis
