#include "server/calls/request.h"

#include <google/protobuf/arena.h>
#include <google/protobuf/message.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

// For each byte of the parsed form, which stands for both its objects and their contents.
constexpr double kParseNanosecondsPerByte = 0.6;
// Lets a request at the limit, which is nearly all content, have objects to hold that content.
constexpr size_t kParseSlackBytes = 64 * kKiB;
// An arena keeps what a growing list discards, which for a longer request would escape the limits.
constexpr size_t kMostArenaRequestBytes = 16 * kKiB;

// A model's request is some hundreds of small objects, which take longer to allocate than to parse.
struct RequestArena {
  RequestArena() : arena(first_block.data(), first_block.size()) {}

  alignas(std::max_align_t) std::array<char, 12 * kKiB> first_block;
  google::protobuf::Arena arena;
};

std::shared_ptr<google::protobuf::Message> NewMessage(const google::protobuf::Message& type,
                                                      size_t request_bytes) {
  if (request_bytes > kMostArenaRequestBytes) {
    return std::shared_ptr<google::protobuf::Message>(type.New());
  }
  const auto owner = std::make_shared<RequestArena>();
  return {owner, type.New(&owner->arena)};
}

}  // namespace

absl::Status ReceivedRequest::Translate() {
  const CallMemory::Usage before = memory_.usage();
  // Only the server's bytes in flight limit the scratch memory.
  Budget budget(std::numeric_limits<int64_t>::max(), &memory_);
  ASSIGN_OR_RETURN(wire::MessageWriter message,
                   std::exchange(translator_, nullptr)->ToRequest(bytes_, budget));
  memory_.RollBackTo(before);
  memory_.Release(bytes_.size);
  bytes_ = AsReceived(std::move(message));
  return memory_.Admit(bytes_.size);
}

absl::StatusOr<const google::protobuf::Message*> ReceivedRequest::ParseWithin(
    const google::protobuf::Message& type, double limit) {
  if (parsed_ != nullptr) return parsed_.get();
  if (translator_ != nullptr) {
    if (Translator::kRequestNanoseconds * static_cast<double>(bytes_.size) > limit) return nullptr;
    RETURN_IF_ERROR(Translate());
  }
  const size_t most = max_message_bytes_ + kParseSlackBytes;
  const auto most_in_time =
      static_cast<size_t>(std::min(limit / kParseNanosecondsPerByte, static_cast<double>(most)));
  if (bytes_.size > most_in_time) return nullptr;
  ASSIGN_OR_RETURN(const size_t size, MeasureParsed(bytes_, *type.GetDescriptor(), most_in_time));
  if (size > most) {
    return Error(Reason::kTooLarge,
                 "the request has so many tensors, strings or values that parsing its {} bytes "
                 "would take more than the limit of {} (--max-message-bytes); send smaller batches",
                 bytes_.size, max_message_bytes_);
  }
  if (size > most_in_time) return nullptr;

  RETURN_IF_ERROR(memory_.Admit(size));
  std::shared_ptr<google::protobuf::Message> message = NewMessage(type, bytes_.size);
  RETURN_IF_ERROR(ParseInto(bytes_, *message));
  parsed_ = std::move(message);
  work_of_parsing_ = {kParseNanosecondsPerByte * static_cast<double>(std::max(size, bytes_.size))};
  memory_.Release(std::exchange(bytes_, {}).size);
  return parsed_.get();
}

}  // namespace tensorops::server
