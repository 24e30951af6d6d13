#include <spdlog/spdlog.h>

#include <vector>

#include "core/maps/changes.h"
#include "core/maps/map_ops.h"
#include "server/calls/registration.h"
#include "server/ops/op.h"
#include "server/services/lookups.h"
#include "server/services/map_requests.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

// The map and the key that a single-key request names.
struct KeyInMap {
  std::shared_ptr<Map> map;
  Tensor key;
};

template <typename Request>
absl::StatusOr<KeyInMap> OpenKey(Call& call, const Request& request) {
  KeyInMap target;
  ASSIGN_OR_RETURN(target.map, OpenMap(call, request.map_name()));
  ASSIGN_OR_RETURN(target.key, call.decoder().Decode("key", request.key()));
  return target;
}

// For the calls whose subject is the map itself, and not a key in it.
absl::Status AbsentMapIsNotFound(const absl::Status& status) {
  if (ReasonOf(status) != Reason::kMapAbsent) return status;
  return MakeStatus(absl::StatusCode::kNotFound, Reason::kMapAbsent, MessageOf(status));
}

absl::Status HandleCreate(Call& call, const v1::EmptyTensorMapRequest& request,
                          MessageWriter& reply) {
  ImportHeader header{request.map_name()};
  ASSIGN_OR_RETURN(header.spec, wire::DecodeSpecField(request));
  ASSIGN_OR_RETURN(header.options, wire::DecodeOptionsField(request));
  ASSIGN_OR_RETURN(const std::unique_ptr<MapImport> import, BeginImport(call, header));
  ASSIGN_OR_RETURN(const MapInfo info, import->Commit(call.context()));
  spdlog::info("created map {}", info.name);
  reply = InfoReply<v1::EmptyTensorMapResponse>(info);
  return absl::OkStatus();
}

absl::Status HandleInsert(Call& call, const v1::TensorMapInsertRequest& request, MessageWriter&) {
  ASSIGN_OR_RETURN(const KeyInMap target, OpenKey(call, request));
  ASSIGN_OR_RETURN(const Tensor value, call.decoder().Decode("value", request.value()));
  return InsertOne(call.context(), *target.map, {target.key, value});
}

absl::Status HandleErase(Call& call, const v1::TensorMapEraseRequest& request, MessageWriter&) {
  ASSIGN_OR_RETURN(const KeyInMap target, OpenKey(call, request));
  return EraseOne(call.context(), *target.map, target.key);
}

absl::StatusOr<Work> DeclareHasKey(Call& call, const v1::TensorMapHasKeyRequest& request, double) {
  RETURN_IF_ERROR(BeginLookup(call, request.map_name()));
  return WorkToCopy(SpecOf(request.key()), MeanStringBytes(request.key()));
}

absl::Status HandleHasKey(Call& call, const v1::TensorMapHasKeyRequest& request,
                          MessageWriter& reply) {
  RETURN_IF_ERROR(BeginLookup(call, request.map_name()));
  ASSIGN_OR_RETURN(const Tensor key, call.decoder().Decode("key", request.key()));
  bool found = false;
  const auto look_up = [&](const Map& map) {
    ASSIGN_OR_RETURN(found, HasKey(call.context(), map, key));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ReadMap(call, request.map_name(), look_up).status());
  v1::TensorMapHasKeyResponse response;
  response.set_has_key(found);
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleSize(Call& call, const v1::TensorMapSizeRequest& request, MessageWriter& reply) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, OpenMap(call, request.map_name()));
  ASSIGN_OR_RETURN(const MapInfo info, map->Describe(call.context()));
  v1::TensorMapSizeResponse response;
  response.set_size(info.size);
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleStackKeys(Call& call, const v1::TensorMapStackKeysRequest& request,
                             MessageWriter& reply) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, OpenMap(call, request.map_name()));
  ASSIGN_OR_RETURN(const auto dtype, wire::DecodeOptionalDType("key_dtype", request.key_dtype()));
  ASSIGN_OR_RETURN(const Tensor keys, StackKeys(call.context(), *map, dtype));
  return call.Encode(reply, v1::TensorMapStackKeysResponse::kKeysFieldNumber, keys);
}

absl::Status HandleBatchInsert(Call& call, const v1::BatchInsertRequest& request, MessageWriter&) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, OpenMap(call, request.map_name()));
  ASSIGN_OR_RETURN(const MapEntries entries, DecodeEntries(call, request));
  return BatchInsert(call.context(), *map, entries);
}

absl::Status HandleBatchErase(Call& call, const v1::BatchEraseRequest& request,
                              MessageWriter& reply) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, OpenMap(call, request.map_name()));
  ASSIGN_OR_RETURN(const Tensor keys, call.decoder().Decode("keys", request.keys()));
  ASSIGN_OR_RETURN(const size_t erased, BatchErase(call.context(), *map, keys));
  v1::BatchEraseResponse response;
  response.set_erased(static_cast<int64_t>(erased));
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::StatusOr<MapChange> DecodeChange(Call& call, const v1::ApplyChangesRequest::Change& message) {
  MapChange change{message.map_name(), message.expected_map_id()};
  if (message.has_erase_keys()) {
    ASSIGN_OR_RETURN(change.erase_keys, call.decoder().Decode("erase_keys", message.erase_keys()));
  }
  if (!message.columns().empty()) {
    if (!message.has_keys() || message.has_values()) {
      return InvalidArgument("columns need keys, and no values");
    }
    ASSIGN_OR_RETURN(change.rows.emplace().keys, call.decoder().Decode("keys", message.keys()));
    for (const auto& [name, values] : message.columns()) {
      ASSIGN_OR_RETURN(change.rows->columns[name],
                       call.decoder().Decode("column " + Quoted(name), values));
    }
    return change;
  }
  if (message.has_keys() != message.has_values()) {
    return InvalidArgument("give both keys and values, or neither");
  }
  if (message.has_keys()) {
    ASSIGN_OR_RETURN(change.inserts, DecodeEntries(call, message));
  }
  return change;
}

absl::Status HandleApplyChanges(Call& call, const v1::ApplyChangesRequest& request,
                                MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  RETURN_IF_ERROR(CheckChangedMaps(static_cast<size_t>(request.changes_size())));
  std::vector<MapChange> changes;
  for (const auto& message : request.changes()) {
    absl::StatusOr<MapChange> change = DecodeChange(call, message);
    if (!change.ok())
      return WithContext(fmt::format("changes[{}]", changes.size()), change.status());
    changes.push_back(*std::move(change));
  }
  StreamPlace stream{request.position()};
  if (request.has_expected_position()) stream.expected_position = request.expected_position();
  return ApplyChanges(call.context(), *store, changes, stream);
}

absl::Status HandleSwap(Call& call, const v1::SwapMapsRequest& request, MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  // Each pair needs a map of its own, so a longer list cannot succeed.
  const size_t most = call.backend().config.max_maps;
  if (static_cast<size_t>(request.pairs_size()) > most) {
    return InvalidArgument("pairs has {} elements, but there are at most {} maps (--max-maps)",
                           request.pairs_size(), most);
  }
  std::vector<SwapPair> pairs;
  for (const auto& pair : request.pairs()) {
    pairs.push_back({pair.first_name(), pair.second_name(), pair.expected_first_id()});
  }
  RETURN_IF_ERROR(store->Swap(call.context(), pairs, request.allow_spec_change()));
  for (const SwapPair& pair : pairs) {
    spdlog::info("swapped maps {} and {}", pair.first_name, pair.second_name);
  }
  return ForgetVanishedNames(call, *store);
}

absl::Status HandleGet(Call& call, const v1::GetMapRequest& request, MessageWriter& reply) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  absl::StatusOr<MapInfo> info = store->Describe(call.context(), request.map_name());
  RETURN_IF_ERROR(AbsentMapIsNotFound(info.status()));
  info->name = request.map_name();
  reply = InfoReply<v1::GetMapResponse>(*info);
  return absl::OkStatus();
}

absl::Status HandleList(Call& call, const v1::ListMapsRequest& request, MessageWriter& reply) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  const auto& digests = request.digests();
  ASSIGN_OR_RETURN(const std::vector<MapInfo> maps,
                   digests.empty()
                       ? store->List(call.context())
                       : store->ListByDigests(call.context(), {digests.begin(), digests.end()}));
  v1::ListMapsResponse response;
  for (const MapInfo& info : maps) *response.add_maps() = wire::EncodeMapInfo(info);
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleDelete(Call& call, const v1::DeleteMapRequest& request, MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  RETURN_IF_ERROR(AbsentMapIsNotFound(
      store->Delete(call.context(), request.map_name(), request.expected_map_id())));
  spdlog::info("deleted map {}", request.map_name());
  return ForgetVanishedNames(call, *store);
}

}  // namespace

void AddMapService(Methods& methods) {
  ServiceBuilder service(methods, kMapService);
  service.Unary("TensorMapHasKey", kSmallRead, HandleHasKey, DeclareHasKey);
  service.Unary("TensorMapSize", kSmallRead, HandleSize);
  service.Unary("GetMap", kSmallRead, HandleGet);
  service.Unary("ListMaps", kLargeRead, HandleList);
  service.Unary("TensorMapStackKeys", kLargeRead, HandleStackKeys);

  service.Unary("EmptyTensorMap", kWrite, HandleCreate);
  service.Unary("TensorMapInsert", kWrite, HandleInsert);
  service.Unary("TensorMapErase", kWrite, HandleErase);
  service.Unary("BatchInsert", kWrite, HandleBatchInsert);
  service.Unary("BatchErase", kWrite, HandleBatchErase);
  service.Unary("ApplyChanges", kWrite, HandleApplyChanges);
  service.Unary("SwapMaps", kWrite, HandleSwap);
  service.Unary("DeleteMap", kWrite, HandleDelete);
}

}  // namespace tensorops::server
