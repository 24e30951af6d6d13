#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "tensorops/client_future.h"
#include "tensorops/client_options.h"
#include "tensorops/client_streams.h"
#include "tensorops/map_types.h"
#include "tensorops/op_types.h"
#include "tensorops/pipeline.h"
#include "tensorops/reason.h"
#include "tensorops/tensor.h"

// The client of a tensorops server:
//
//   absl::StatusOr<Client> client = Client::Create({.addresses = {"127.0.0.1:50051"}});
//   absl::StatusOr<Tensor> buckets = client->Bucketize(prices, {0, 10, 100});
//   Future<LookupResult> rows = client->async().BatchLookup("items", ids);
namespace tensorops {

// info.proto documents each field.
struct ServerInfo {
  std::string version;
  std::string device;
  std::string simd_target;
  int32_t threads = 0;
  std::string store;
  int64_t max_message_bytes = 0;
  int64_t max_map_bytes = 0;
  int64_t max_maps = 0;
};

struct BatchLookupOptions {
  // The value for absent keys: one whole value, a scalar that fills one, or a value for each key.
  // Without it, an absent key fails the call.
  std::optional<Tensor> default_value = {};
  std::optional<Pooling> pooling = {};
};

struct PositionedResult : LookupResult {
  // The map's position when it was read, or zero if it has none.
  uint64_t position = 0;
};

struct SwapMapsOptions {
  bool allow_spec_change = false;
};

// The value of one field, for RunOp. A number, or a list of them, is a tensor of any dtype that
// holds it. A repeated message takes a tensor for each. An enum is its value's name in lower case,
// without the prefix: "threefry".
struct OpArgument {
  // NOLINTBEGIN(google-explicit-constructor)
  OpArgument(Tensor tensor) : value(std::move(tensor)) {}
  OpArgument(std::vector<Tensor> tensors) : value(std::move(tensors)) {}
  OpArgument(std::string text) : value(std::move(text)) {}
  OpArgument(const char* text) : value(std::string(text)) {}
  OpArgument(DType dtype) : value(dtype) {}
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  OpArgument(T number) : value(Tensor::Scalar(number)) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<Tensor, std::vector<Tensor>, std::string, DType> value;
};

// The fields of an op's response, by name.
struct OpResult {
  // A tensor that the server left out is absent. A number is a scalar.
  ByName<Tensor> tensors;
  // The repeated fields.
  ByName<std::vector<Tensor>> lists;
};

namespace client_internal {

class DeclaredInputs;
class Routes;
class SharedRegions;
class Transport;
struct Request;

struct Route {
  std::shared_ptr<Transport> transport;
  std::shared_ptr<DeclaredInputs> declared_inputs;
  absl::Duration timeout;
  absl::Time deadline = absl::InfiniteFuture();
  // Null without ClientOptions::shared_memory.
  std::shared_ptr<SharedRegions> shared_regions = {};
  // If set, a thread that blocks in a call asks this now and then. True cancels the call.
  std::function<bool()> is_interrupted = {};
};

}  // namespace client_internal

// The calls that have one reply, named after their RPCs, which the .proto files document. Use them
// through Client, where they block, or AsyncClient, where they return a Future.
//
// A failure is the server's status, for which ReasonOf works, or the transport's. After
// UNAVAILABLE (other than Reason::kOverloaded) or DEADLINE_EXCEEDED, a write may have happened.
template <bool kAsync>
class Calls {
 public:
  template <typename T>
  using Returns = std::conditional_t<kAsync, Future<T>, ResultOf<T>>;

  // Any op, by the name of its field in pipeline.proto's Step, such as "bucketize". `fields` are
  // those of its request, with dots between the names of nested ones.
  Returns<OpResult> RunOp(std::string_view name, const ByName<OpArgument>& fields) const;

  Returns<Tensor> Bucketize(const Tensor& input, const std::vector<float>& boundaries) const;
  // With one list of boundaries for each index of the input's last axis.
  Returns<Tensor> BucketizeColumns(const Tensor& input,
                                   const std::vector<std::vector<float>>& boundaries) const;
  Returns<ShuffleResult> StatelessShuffle(const Tensor& value, const ShuffleOptions& options) const;
  Returns<std::vector<Tensor>> MergeDedupData(const DedupVectors& vectors, const Tensor& tuple_mask,
                                              const DedupOptions& options = {}) const;
  Returns<DedupVectors> SplitDedupData(const std::vector<Tensor>& input, const Tensor& tuple_mask,
                                       const DedupOptions& options = {}) const;

  Returns<Tensor> Hash(const Tensor& input, const HashOptions& options) const;
  Returns<Tensor> Cross(const std::vector<Tensor>& input, int64_t num_bins) const;
  Returns<Tensor> Normalize(const Tensor& input, const Tensor& mean, const Tensor& variance) const;
  Returns<Tensor> Rescale(const Tensor& input, const Tensor& scale, const Tensor& offset) const;
  Returns<Tensor> Encode(const Tensor& input, int64_t num_tokens, EncodeMode mode) const;
  Returns<Tensor> Tokenize(const Tensor& input, const TokenizeOptions& options) const;
  Returns<Tensor> Concat(const std::vector<Tensor>& input, bool flatten = false) const;
  Returns<Tensor> Cast(const Tensor& input, DType dtype) const;

  Returns<MapInfo> EmptyTensorMap(std::string_view map_name,
                                  const std::optional<MapSpec>& spec = {},
                                  const MapOptions& options = {}) const;
  Returns<void> TensorMapInsert(std::string_view map_name, const Tensor& key,
                                const Tensor& value) const;
  Returns<Tensor> TensorMapLookup(std::string_view map_name, const Tensor& key,
                                  std::optional<DType> value_dtype = {}) const;
  Returns<void> TensorMapErase(std::string_view map_name, const Tensor& key) const;
  Returns<bool> TensorMapHasKey(std::string_view map_name, const Tensor& key) const;
  Returns<int64_t> TensorMapSize(std::string_view map_name) const;
  Returns<Tensor> TensorMapStackKeys(std::string_view map_name,
                                     std::optional<DType> key_dtype = {}) const;

  Returns<void> BatchInsert(std::string_view map_name, const Tensor& keys,
                            const Tensor& values) const;
  Returns<LookupResult> BatchLookup(std::string_view map_name, const Tensor& keys,
                                    const BatchLookupOptions& options = {}) const;
  Returns<PositionedResult> BatchLookupWithPosition(std::string_view map_name, const Tensor& keys,
                                                    const BatchLookupOptions& options = {}) const;
  // Returns the number of keys that were present.
  Returns<int64_t> BatchErase(std::string_view map_name, const Tensor& keys) const;
  // Applies all the changes or none. After a failure with an unknown outcome, such as a timeout,
  // the maps' position tells which.
  Returns<void> ApplyChanges(const std::vector<MapChange>& changes,
                             const StreamPlace& stream = {}) const;

  Returns<MapInfo> CopyMap(std::string_view source_name, std::string_view target_name) const;
  Returns<void> SwapMaps(const std::vector<SwapPair>& pairs,
                         const SwapMapsOptions& options = {}) const;
  Returns<MapInfo> GetMap(std::string_view map_name) const;
  // Sorted by name. With `digests`, only the first map that has each.
  Returns<std::vector<MapInfo>> ListMaps(const std::vector<std::string>& digests = {}) const;
  // An `expected_map_id` of zero matches any.
  Returns<void> DeleteMap(std::string_view map_name, uint64_t expected_map_id = 0) const;

  // Sorted by name. With a `table_name`, only that one or none.
  Returns<std::vector<TableInfo>> ListTables(std::string_view table_name = {}) const;
  Returns<void> DeleteTable(std::string_view table_name) const;

  // Numbers are converted to the dtypes that the pipeline declares. Floats are rounded to narrower
  // floats; any other change of value is INVALID_ARGUMENT, which names the input.
  //
  // The client learns a named pipeline's dtypes from ListPipelines, or when the server refuses
  // those that were sent, and then sends the call again. So only the first call, or the first after
  // a reload, can take more than one round trip to succeed.
  Returns<PipelineResult> RunPipeline(std::string_view pipeline_name, const ByName<Tensor>& inputs,
                                      const RunOptions& options = {}) const;
  // The same for one version, where 0 means the active one. The result names the version that ran.
  Returns<VersionedResult> RunPipelineVersion(std::string_view pipeline_name, int64_t version,
                                              const ByName<Tensor>& inputs,
                                              const RunOptions& options = {}) const;
  // Sends the pipeline along, for the server to check and prepare on every call.
  Returns<PipelineResult> RunPipeline(const PipelineSpec& pipeline, const ByName<Tensor>& inputs,
                                      const RunOptions& options = {}) const;
  // Lists every pipeline, or only the one called `pipeline_name` if that is not empty.
  Returns<std::vector<PipelineInfo>> ListPipelines(std::string_view pipeline_name = {}) const;
  // The same with their versions. Each describes its active one, unless `version` names another.
  Returns<std::vector<VersionedPipeline>> ListPipelineVersions(std::string_view pipeline_name = {},
                                                               int64_t version = 0) const;

  // Gives the new version. The checks' inputs are converted as RunPipeline's are.
  Returns<int64_t> PublishPipeline(std::string_view pipeline_name, const PipelineSpec& pipeline,
                                   const PublishOptions& options = {}) const;
  // The keys that such a publish's checks would read from each of its `check_rows`.
  Returns<ByName<Tensor>> FindCheckKeys(std::string_view pipeline_name,
                                        const PipelineSpec& pipeline,
                                        const PublishOptions& options) const;
  // An `expected_active_version` of zero matches any.
  Returns<void> ActivatePipeline(std::string_view pipeline_name, int64_t version,
                                 int64_t expected_active_version = 0) const;
  // Activates the version that was active before the present one, and gives its number.
  Returns<int64_t> RollbackPipeline(std::string_view pipeline_name,
                                    int64_t expected_active_version = 0) const;
  // Any version but the active one.
  Returns<void> DeletePipelineVersion(std::string_view pipeline_name, int64_t version) const;
  // With all its versions.
  Returns<void> DeletePipeline(std::string_view pipeline_name) const;
  // Gives the deleted versions. pipeline.proto says which ones stay.
  Returns<std::vector<int64_t>> PrunePipeline(std::string_view pipeline_name, size_t keep) const;
  // Frees staged maps that no publish will take. Other ids are passed over.
  Returns<void> DiscardStagedMaps(const std::vector<uint64_t>& map_ids) const;

  Returns<ServerInfo> GetServerInfo() const;
  // gRPC's health check. False while the server that answers is starting or shutting down.
  Returns<bool> IsServing() const;

 protected:
  explicit Calls(client_internal::Route route) : route_(std::move(route)) {}

  client_internal::Route route_;

 private:
  template <typename T>
  Returns<T> Send(absl::StatusOr<client_internal::Request> request,
                  // NOLINTNEXTLINE(performance-unnecessary-value-param): a future keeps it.
                  std::function<ResultOf<T>(const client_internal::Reply&)> decode) const;
};

extern template class Calls<false>;
extern template class Calls<true>;

// From Client::async().
class AsyncClient : public Calls<true> {
 public:
  // Gives the next batch of an import, or nothing at its end.
  using EntrySource = std::function<absl::StatusOr<std::optional<MapEntries>>()>;
  using EntrySink = std::function<absl::Status(const MapEntries&)>;

  // Each runs a whole transfer on a thread of its own, which calls `source` or `sink` as fast as
  // the server keeps up, and then the Future's callbacks. A failure from either ends the transfer,
  // as Cancel does before the next batch; an import then changes nothing.
  Future<MapInfo> ImportMap(ImportHeader header, EntrySource source) const;
  Future<MapInfo> ExportMap(std::string map_name, EntrySink sink) const;

 private:
  friend class Client;
  explicit AsyncClient(client_internal::Route route) : Calls(std::move(route)) {}
};

// Thread-safe. Copies are cheap and share their connections, which close with the last copy, call
// or stream. Make one and keep it.
class Client : public Calls<false> {
 public:
  // INVALID_ARGUMENT for options that cannot work. It does not wait for a server: one that is
  // unreachable shows as UNAVAILABLE from a call, and is used as soon as it is back.
  static absl::StatusOr<Client> Create(const ClientOptions& options = {});

  // Returns a copy that uses `timeout` instead of ClientOptions::timeout.
  Client WithTimeout(absl::Duration timeout) const;
  absl::Duration timeout() const { return route_.timeout; }
  // A copy whose calls and streams also end at `deadline`, such as that of a request being served.
  Client WithDeadline(absl::Time deadline) const;

  // The same connections and time limits, with calls that do not block.
  AsyncClient async() const { return AsyncClient(route_); }

  absl::StatusOr<ImportStream> ImportMap(const ImportHeader& header) const;
  absl::StatusOr<TableStream> LoadTable(const TableHeader& header) const;
  absl::StatusOr<ExportStream> ExportMap(std::string_view map_name,
                                         const ExportOptions& options = {}) const;

 private:
  friend class AsyncClient;
  friend class client_internal::Routes;
  explicit Client(client_internal::Route route) : Calls(std::move(route)) {}
};

}  // namespace tensorops
