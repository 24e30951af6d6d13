#include "server/services/map_requests.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/maps/map_ops.h"
#include "core/maps/map_rules.h"
#include "wire/entry_messages.h"

namespace tensorops::server {

absl::StatusOr<int64_t> ImportEntries(Call& call, const v1::MapEntries& message,
                                      MapImport& import) {
  ASSIGN_OR_RETURN(const TransferredEntries entries, wire::DecodeEntries(message, call.decoder()));
  ASSIGN_OR_RETURN(const Rows rows,
                   EncodeTransferred(import.codec(), entries, call.context().budget()));
  RETURN_IF_ERROR(import.Add(call.context(), rows));
  return static_cast<int64_t>(rows.keys.size());
}

absl::StatusOr<std::optional<wire::MessageWriter>> NextEntriesMessage(Call& call, MapCursor& cursor,
                                                                      bool encoded) {
  call.WaiveLimits();
  // Small enough to be imported again, even in typed fields, by a server with the same limit.
  const size_t bytes = std::min(kMiB, call.backend().config.max_message_bytes / 16);
  ASSIGN_OR_RETURN(const std::optional<TransferredEntries> entries,
                   NextEntries(call.context(), cursor, bytes, encoded));
  if (!entries) return std::optional<wire::MessageWriter>();
  wire::MessageWriter message;
  RETURN_IF_ERROR(wire::ForEachField(*entries, [&](int field, const Tensor& tensor) {
    return call.Encode(message, field, tensor);
  }));
  return std::optional(std::move(message));
}

void DropStaged(MapStore& store, std::span<const uint64_t> ids) {
  if (ids.empty()) return;
  // The call's own deadline may be what has failed.
  Cancellation timeout;
  timeout.set_deadline(Cancellation::Clock::now() + std::chrono::seconds(2));
  const auto drop = [&](CatalogContents& catalog) {
    size_t dropped = 0;
    for (const uint64_t id : ids) dropped += catalog.staged.erase(id);
    return dropped == 0 ? absl::CancelledError() : absl::OkStatus();
  };
  store.Change(OpContext(nullptr, {}, &timeout), drop).IgnoreError();
}

absl::Status CheckVersionNumber(int64_t number) {
  if (number > 0) return absl::OkStatus();
  return InvalidArgument("version is {}, but needs to be 1 or more", number);
}

absl::Status CheckPublishedName(Call& call, const std::string& name, absl::StatusCode if_a_file) {
  RETURN_IF_ERROR(CheckMapName("pipeline_name", name));
  if (!call.backend().pipelines.IsFile(name)) return absl::OkStatus();
  return Error(if_a_file, "pipeline {} is a file of --pipelines, and changes only with that file",
               Quoted(name));
}

}  // namespace tensorops::server
