#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/calls/call.h"
#include "wire/map_messages.h"

// What the handlers that use maps share.
namespace tensorops::server {

constexpr char kMapService[] = "tensorops.v1.MapService";

inline absl::StatusOr<std::shared_ptr<Map>> OpenMap(Call& call, std::string_view name) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  return store->Open(call.context(), name);
}

// A replacement whose header has no options takes those of the map that has the name now.
inline absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(Call& call,
                                                              const ImportHeader& header) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  MapOptions options = header.options.value_or(MapOptions());
  if (!header.options && header.replace) {
    const absl::StatusOr<std::shared_ptr<Map>> replaced = OpenMap(call, header.map_name);
    if (replaced.ok()) {
      options = (*replaced)->record().options;
      if ((*replaced)->spec() != header.spec) options.encoding = RowEncoding::kNone;
    } else if (ReasonOf(replaced.status()) != Reason::kMapAbsent) {
      return replaced.status();
    }
  }
  return store->BeginImport(call.context(), header, options);
}

// After a change that may have taken names away.
inline absl::Status ForgetVanishedNames(Call& call, const MapStore& store) {
  // There the next scrape does it, since a listing that failed would fail a change that is made.
  if (store.remote()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<MapInfo> maps, store.List(call.context()));
  call.backend().map_counters.Retain(maps);
  return absl::OkStatus();
}

// Gives the number of entries.
absl::StatusOr<int64_t> ImportEntries(Call& call, const v1::MapEntries& message, MapImport& import);
// The cursor's next rows as a MapEntries, or none at its end. It waives the message's limits.
absl::StatusOr<std::optional<wire::MessageWriter>> NextEntriesMessage(Call& call, MapCursor& cursor,
                                                                      bool encoded);

// Drops the maps among `ids` that are staged. Any that this misses go when their time is up.
void DropStaged(MapStore& store, std::span<const uint64_t> ids);

absl::Status CheckVersionNumber(int64_t number);
// Fails with `if_a_file` for the name of a pipeline of --pipelines.
absl::Status CheckPublishedName(Call& call, const std::string& name, absl::StatusCode if_a_file);

// From a message with the fields `keys` and `values`.
template <typename Message>
absl::StatusOr<MapEntries> DecodeEntries(Call& call, const Message& message) {
  MapEntries entries;
  ASSIGN_OR_RETURN(entries.keys, call.decoder().Decode("keys", message.keys()));
  ASSIGN_OR_RETURN(entries.values, call.decoder().Decode("values", message.values()));
  return entries;
}

// A response whose one field is `info`.
template <typename Response>
wire::MessageWriter InfoReply(const MapInfo& info) {
  Response response;
  *response.mutable_info() = wire::EncodeMapInfo(info);
  return wire::MessageWriter(response);
}

}  // namespace tensorops::server
