// Drives a fresh server's handlers with a series of messages. Each is a byte with the length of a
// method's name, plus 128 for typed replies; the name; a two-byte length; and the bytes. Messages
// for the same streaming method go to one call.
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <numeric>
#include <optional>

#include "core/maps/local/local_store.h"
#include "server/calls/placement.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

// Whether the call wants another message.
bool Deliver(Call& call, std::string_view message) {
  // Two pieces, as when a message spans the transport's buffers.
  const size_t half = message.size() / 2;
  if (!call.Receive({{message.substr(0, half), message.substr(half)}, message.size()}).ok()) {
    return false;
  }
  while (true) {
    const absl::StatusOr<Placement> placement = ChoosePlacement(call, /*alone=*/true);
    const absl::StatusOr<Action> action =
        placement.ok() ? RunPlaced(call, *placement) : placement.status();
    call.ReleaseMemory();
    const absl::Status& status = action.status();
    Require(!absl::IsInternal(status) && !absl::IsDataLoss(status) &&
            status.message().size() < 2000);
    if (!status.ok()) return false;
    if (action->then != Action::Then::kContinue) return action->then == Action::Then::kRead;
  }
}

// One for all inputs, because starting its threads would take longer than most inputs do.
Backend& SharedBackend() {
  static Backend* const backend = [] {
    spdlog::set_level(spdlog::level::off);
    Config config;
    config.max_message_bytes = kMiB;
    auto* fresh = new Backend(config);
    fresh->SetStore(*OpenLocalStore({.max_bytes = 4 * kMiB, .max_maps = 4}));
    Require(fresh->pipelines.LoadFiles(PIPELINE_DIRECTORY, kMiB).ok());
    return fresh;
  }();
  return *backend;
}

// An unknown name stands for some method too, so that mutations reach them all.
const Method& MethodCalled(std::string_view name) {
  const Methods& methods = AllMethods();
  for (const Method& method : methods) {
    if (method.name == name) return method;
  }
  return methods[std::accumulate(name.begin(), name.end(), size_t{0}) % methods.size()];
}

void Run(ByteReader input) {
  Backend& backend = SharedBackend();
  std::optional<Call> call;
  const Method* open_method = nullptr;
  while (!input.rest().empty()) {
    const auto selector = input.Read<uint8_t>();
    const Method& method = MethodCalled(input.Take(selector & 0x3f));
    const std::string_view message = input.Take(input.Read<uint16_t>());
    if (!input.ok()) break;
    if (&method != open_method) {
      call.emplace(
          backend, method,
          Caller{.encoding = selector >= 0x80 ? wire::Encoding::kTyped : wire::Encoding::kPacked});
    }
    open_method = Deliver(*call, message) ? &method : nullptr;
  }
  call.reset();
  MapStore& store = **backend.store();
  const auto clear = [](CatalogContents& catalog) {
    catalog = {};
    return absl::OkStatus();
  };
  Require(store.Change({}, clear).ok());
  Require(backend.inflight_bytes.used() == 0 && store.bytes_in_use() == 0);
}

}  // namespace
}  // namespace tensorops::server

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tensorops::server::Run(tensorops::ByteReader({reinterpret_cast<const char*>(data), size}));
  return 0;
}
