#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>

#include <utility>

#include "client/cpp/ops.h"
#include "client/cpp/pipelines.h"
#include "client/cpp/transport.h"
#include "core/base/status.h"
#include "tensorops/client.h"
#include "tensorops/v1/info.pb.h"
#include "tensorops/v1/maps.pb.h"
#include "tensorops/v1/ops.pb.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/map_messages.h"
#include "wire/table_messages.h"
#include "wire/tensor_decoder.h"

namespace tensorops {
namespace {

using client_internal::Effect;
using client_internal::MakeRequest;
using client_internal::Method;
using client_internal::Reply;
using client_internal::Request;
using wire::TensorDecoder;

constexpr Method kBucketize{"/tensorops.v1.OpService/Bucketize", Effect::kRead};
constexpr Method kShuffle{"/tensorops.v1.OpService/StatelessShuffle", Effect::kRead};
constexpr Method kMerge{"/tensorops.v1.OpService/MergeDedupData", Effect::kRead};
constexpr Method kSplit{"/tensorops.v1.OpService/SplitDedupData", Effect::kRead};
constexpr Method kHash{"/tensorops.v1.OpService/Hash", Effect::kRead};
constexpr Method kCross{"/tensorops.v1.OpService/Cross", Effect::kRead};
constexpr Method kNormalize{"/tensorops.v1.OpService/Normalize", Effect::kRead};
constexpr Method kRescale{"/tensorops.v1.OpService/Rescale", Effect::kRead};
constexpr Method kEncode{"/tensorops.v1.OpService/Encode", Effect::kRead};
constexpr Method kTokenize{"/tensorops.v1.OpService/Tokenize", Effect::kRead};
constexpr Method kConcat{"/tensorops.v1.OpService/Concat", Effect::kRead};
constexpr Method kCast{"/tensorops.v1.OpService/Cast", Effect::kRead};
constexpr Method kEmptyMap{"/tensorops.v1.MapService/EmptyTensorMap", Effect::kWrite};
constexpr Method kInsert{"/tensorops.v1.MapService/TensorMapInsert", Effect::kWrite};
constexpr Method kLookup{"/tensorops.v1.MapService/TensorMapLookup", Effect::kRead};
constexpr Method kErase{"/tensorops.v1.MapService/TensorMapErase", Effect::kWrite};
constexpr Method kHasKey{"/tensorops.v1.MapService/TensorMapHasKey", Effect::kRead};
constexpr Method kSize{"/tensorops.v1.MapService/TensorMapSize", Effect::kRead};
constexpr Method kStackKeys{"/tensorops.v1.MapService/TensorMapStackKeys", Effect::kRead};
constexpr Method kBatchInsert{"/tensorops.v1.MapService/BatchInsert", Effect::kWrite};
constexpr Method kBatchLookup{"/tensorops.v1.MapService/BatchLookup", Effect::kRead};
constexpr Method kBatchErase{"/tensorops.v1.MapService/BatchErase", Effect::kWrite};
constexpr Method kApplyChanges{"/tensorops.v1.MapService/ApplyChanges", Effect::kWrite};
constexpr Method kCopyMap{"/tensorops.v1.MapService/CopyMap", Effect::kWrite};
constexpr Method kSwapMaps{"/tensorops.v1.MapService/SwapMaps", Effect::kWrite};
constexpr Method kGetMap{"/tensorops.v1.MapService/GetMap", Effect::kRead};
constexpr Method kListMaps{"/tensorops.v1.MapService/ListMaps", Effect::kRead};
constexpr Method kDeleteMap{"/tensorops.v1.MapService/DeleteMap", Effect::kWrite};
constexpr Method kListTables{"/tensorops.v1.TableService/ListTables", Effect::kRead};
constexpr Method kDeleteTable{"/tensorops.v1.TableService/DeleteTable", Effect::kWrite};
constexpr Method kPublish{"/tensorops.v1.PipelineService/PublishPipeline", Effect::kWrite};
constexpr Method kFindCheckKeys{"/tensorops.v1.PipelineService/FindCheckKeys", Effect::kRead};
constexpr Method kActivate{"/tensorops.v1.PipelineService/ActivatePipeline", Effect::kWrite};
constexpr Method kDeletePipeline{"/tensorops.v1.PipelineService/DeletePipeline", Effect::kWrite};
constexpr Method kRollback{"/tensorops.v1.PipelineService/RollbackPipeline", Effect::kWrite};
constexpr Method kPrune{"/tensorops.v1.PipelineService/PrunePipeline", Effect::kWrite};
constexpr Method kDiscardStaged{"/tensorops.v1.PipelineService/DiscardStagedMaps", Effect::kWrite};
constexpr Method kServerInfo{"/tensorops.v1.InfoService/GetServerInfo", Effect::kRead};
constexpr Method kHealthCheck{"/grpc.health.v1.Health/Check", Effect::kRead};

// A program may link its own health.proto, and protobuf allows only one copy. These types have the
// same wire format as its messages.
using HealthCheckRequest = google::protobuf::Empty;
using HealthCheckResponse = google::protobuf::Int32Value;
constexpr int kHealthServing = 1;

struct TensorField {
  int number;
  const Tensor& tensor;
};

// Tensors are kept out of `fields`, so that their elements are sent without a copy.
template <typename Message>
Request MakeRequest(Method method, const Message& fields,
                    std::initializer_list<TensorField> tensors) {
  Request request = MakeRequest(method, fields);
  for (const TensorField& field : tensors) request.message.AddTensor(field.number, field.tensor);
  return request;
}

template <typename Message>
Request WithInputList(Request request, const std::vector<Tensor>& input) {
  for (const Tensor& element : input)
    request.message.AddTensor(Message::kInputFieldNumber, element);
  return request;
}

template <typename Message>
Message ForPipeline(std::string_view pipeline_name, int64_t version) {
  Message fields;
  fields.set_pipeline_name(std::string(pipeline_name));
  fields.set_version(version);
  return fields;
}

template <typename Message>
Message ForMap(std::string_view map_name) {
  Message fields;
  fields.set_map_name(std::string(map_name));
  return fields;
}

template <typename Message>
Request KeyRequest(Method method, const Message& fields, const Tensor& key) {
  return MakeRequest(method, fields, {{Message::kKeyFieldNumber, key}});
}

v1::DataType EncodeDType(std::optional<DType> dtype) {
  return dtype ? static_cast<v1::DataType>(*dtype) : v1::DT_INVALID;
}

template <typename Message>
Message WithSharding(const DedupOptions& options) {
  Message fields;
  if (options.spmd_cores) {
    auto& sharding = *fields.mutable_config()->mutable_spmd_sharding();
    sharding.set_enabled(true);
    sharding.set_num_cores_per_replica(*options.spmd_cores);
  }
  return fields;
}

Request BatchLookupRequestFor(std::string_view map_name, const Tensor& keys,
                              const BatchLookupOptions& options) {
  using Message = v1::BatchLookupRequest;
  auto fields = ForMap<Message>(map_name);
  if (options.pooling) {
    fields.set_combiner(static_cast<v1::Combiner>(options.pooling->combiner));
    fields.set_arithmetic(static_cast<v1::Arithmetic>(options.pooling->arithmetic));
  }
  Request request = MakeRequest(kBatchLookup, fields, {{Message::kKeysFieldNumber, keys}});
  const auto add = [&](int field_number, const std::optional<Tensor>& tensor) {
    if (tensor) request.message.AddTensor(field_number, *tensor);
  };
  add(Message::kDefaultValueFieldNumber, options.default_value);
  if (options.pooling) {
    add(Message::kRowSplitsFieldNumber, options.pooling->row_splits);
    add(Message::kSkipKeyFieldNumber, options.pooling->skip_key);
    add(Message::kWeightsFieldNumber, options.pooling->weights);
  }
  return request;
}

wire::MessageWriter EncodeChange(const MapChange& change) {
  using Message = v1::ApplyChangesRequest::Change;
  auto fields = ForMap<Message>(change.map_name);
  fields.set_expected_map_id(change.expected_map_id);
  wire::MessageWriter message(fields);
  if (change.erase_keys) message.AddTensor(Message::kEraseKeysFieldNumber, *change.erase_keys);
  if (change.inserts) {
    message.AddTensor(Message::kKeysFieldNumber, change.inserts->keys);
    message.AddTensor(Message::kValuesFieldNumber, change.inserts->values);
  }
  if (change.rows) {
    message.AddTensor(Message::kKeysFieldNumber, change.rows->keys);
    for (const auto& [name, values] : change.rows->columns) {
      message.AddTensorEntry(Message::kColumnsFieldNumber, name, values);
    }
  }
  return message;
}

// One Unpack for each kind of response. They are overloads so that Decode can find them.

absl::Status Unpack(const google::protobuf::Empty&, TensorDecoder&) { return absl::OkStatus(); }

absl::StatusOr<Tensor> Unpack(const v1::BucketizeResponse& response, TensorDecoder& decoder) {
  return decoder.Decode("output", response.output());
}

absl::StatusOr<ShuffleResult> Unpack(const v1::StatelessShuffleResponse& response,
                                     TensorDecoder& decoder) {
  ShuffleResult result;
  ASSIGN_OR_RETURN(result.output, decoder.Decode("output", response.output()));
  if (response.has_permutation()) {
    ASSIGN_OR_RETURN(result.permutation, decoder.Decode("permutation", response.permutation()));
  }
  return result;
}

absl::StatusOr<std::vector<Tensor>> Unpack(const v1::MergeDedupDataResponse& response,
                                           TensorDecoder& decoder) {
  std::vector<Tensor> tuple;
  for (const v1::Tensor& element : response.output()) {
    ASSIGN_OR_RETURN(tuple.emplace_back(), decoder.Decode("output", element));
  }
  return tuple;
}

absl::StatusOr<DedupVectors> Unpack(const v1::SplitDedupDataResponse& response,
                                    TensorDecoder& decoder) {
  DedupVectors result;
  ASSIGN_OR_RETURN(result.integer_tensor,
                   decoder.Decode("integer_tensor", response.integer_tensor()));
  ASSIGN_OR_RETURN(result.float_tensor, decoder.Decode("float_tensor", response.float_tensor()));
  return result;
}

template <typename Response>
auto Unpack(const Response& response, TensorDecoder&)
    -> decltype(wire::DecodeMapInfo(response.info())) {
  return wire::DecodeMapInfo(response.info());
}

absl::StatusOr<Tensor> Unpack(const v1::TensorMapLookupResponse& response, TensorDecoder& decoder) {
  return decoder.Decode("value", response.value());
}

absl::StatusOr<bool> Unpack(const v1::TensorMapHasKeyResponse& response, TensorDecoder&) {
  return response.has_key();
}

absl::StatusOr<int64_t> Unpack(const v1::TensorMapSizeResponse& response, TensorDecoder&) {
  return response.size();
}

absl::StatusOr<Tensor> Unpack(const v1::TensorMapStackKeysResponse& response,
                              TensorDecoder& decoder) {
  return decoder.Decode("keys", response.keys());
}

absl::StatusOr<PositionedResult> Unpack(const v1::BatchLookupResponse& response,
                                        TensorDecoder& decoder) {
  PositionedResult result;
  ASSIGN_OR_RETURN(result.values, decoder.Decode("values", response.values()));
  ASSIGN_OR_RETURN(result.found, decoder.Decode("found", response.found()));
  result.map_id = response.map_id();
  result.position = response.position();
  return result;
}

absl::StatusOr<int64_t> Unpack(const v1::PublishPipelineResponse& response, TensorDecoder&) {
  return response.version();
}

absl::StatusOr<int64_t> Unpack(const v1::RollbackPipelineResponse& response, TensorDecoder&) {
  return response.version();
}

absl::StatusOr<std::vector<int64_t>> Unpack(const v1::PrunePipelineResponse& response,
                                            TensorDecoder&) {
  return std::vector<int64_t>(response.deleted_versions().begin(),
                              response.deleted_versions().end());
}

absl::StatusOr<int64_t> Unpack(const v1::BatchEraseResponse& response, TensorDecoder&) {
  return response.erased();
}

absl::StatusOr<std::vector<MapInfo>> Unpack(const v1::ListMapsResponse& response, TensorDecoder&) {
  std::vector<MapInfo> maps;
  for (const v1::MapInfo& info : response.maps()) {
    ASSIGN_OR_RETURN(maps.emplace_back(), wire::DecodeMapInfo(info));
  }
  return maps;
}

absl::StatusOr<std::vector<TableInfo>> Unpack(const v1::ListTablesResponse& response,
                                              TensorDecoder&) {
  std::vector<TableInfo> tables;
  for (const v1::TableInfo& info : response.tables()) {
    ASSIGN_OR_RETURN(tables.emplace_back(), wire::DecodeTableInfo(info));
  }
  return tables;
}

absl::StatusOr<ByName<Tensor>> Unpack(const v1::FindCheckKeysResponse& response,
                                      TensorDecoder& decoder) {
  ByName<Tensor> keys;
  for (const auto& [name, message] : response.keys()) {
    ASSIGN_OR_RETURN(keys[name], decoder.Decode("keys", message));
  }
  return keys;
}

absl::StatusOr<ServerInfo> Unpack(const v1::GetServerInfoResponse& response, TensorDecoder&) {
  return ServerInfo{.version = response.version(),
                    .device = response.device(),
                    .simd_target = response.simd_target(),
                    .threads = response.threads(),
                    .store = response.store(),
                    .max_message_bytes = response.max_message_bytes(),
                    .max_map_bytes = response.max_map_bytes(),
                    .max_maps = response.max_maps()};
}

absl::StatusOr<bool> Unpack(const HealthCheckResponse& response, TensorDecoder&) {
  return response.value() == kHealthServing;
}

// The result's tensors share the parsed response's bytes.
template <typename Response>
auto Decode(const Reply& reply)
    -> decltype(Unpack(std::declval<Response>(), std::declval<TensorDecoder&>())) {
  const auto response = client_internal::NewReplyMessage<Response>();
  RETURN_IF_ERROR(ParseReply(reply, *response));
  TensorDecoder decoder(response, wire::ShortLists::kRefuse);
  auto result = Unpack(*response, decoder);
  if constexpr (!std::is_same_v<decltype(result), absl::Status>) {
    if (!result.ok()) return client_internal::MalformedReply(result.status());
  }
  return result;
}

constexpr auto kDecodeNothing = Decode<google::protobuf::Empty>;
// All responses that consist of one tensor have the same wire format.
constexpr auto kDecodeOutput = Decode<v1::BucketizeResponse>;

}  // namespace

template <bool kAsync>
template <typename T>
auto Calls<kAsync>::Send(absl::StatusOr<Request> request,
                         std::function<ResultOf<T>(const Reply&)> decode) const -> Returns<T> {
  if constexpr (kAsync) {
    return Future<T>(request.ok() ? StartCall(route_, *std::move(request))
                                  : client_internal::FailedCall(request.status()),
                     std::move(decode));
  } else {
    if (!request.ok()) return request.status();
    return decode(RunCall(route_, *std::move(request))->Wait());
  }
}

template <bool kAsync>
auto Calls<kAsync>::RunOp(std::string_view name, const ByName<OpArgument>& fields) const
    -> Returns<OpResult> {
  const absl::StatusOr<const client_internal::OpSchema*> op = client_internal::FindOp(name);
  return Send<OpResult>(
      op.ok() ? (*op)->Encode(fields) : op.status(),
      [op = op.value_or(nullptr)](const Reply& reply) -> absl::StatusOr<OpResult> {
        RETURN_IF_ERROR(reply.status);
        return op->Decode(reply);
      });
}

template <bool kAsync>
auto Calls<kAsync>::Bucketize(const Tensor& input, const std::vector<float>& boundaries) const
    -> Returns<Tensor> {
  v1::BucketizeRequest fields;
  fields.mutable_boundaries()->Add(boundaries.begin(), boundaries.end());
  return Send<Tensor>(
      MakeRequest(kBucketize, fields, {{v1::BucketizeRequest::kInputFieldNumber, input}}),
      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::BucketizeColumns(const Tensor& input,
                                     const std::vector<std::vector<float>>& boundaries) const
    -> Returns<Tensor> {
  v1::BucketizeRequest fields;
  for (const std::vector<float>& column : boundaries) {
    fields.add_column_boundaries()->mutable_values()->Add(column.begin(), column.end());
  }
  return Send<Tensor>(
      MakeRequest(kBucketize, fields, {{v1::BucketizeRequest::kInputFieldNumber, input}}),
      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::StatelessShuffle(const Tensor& value, const ShuffleOptions& options) const
    -> Returns<ShuffleResult> {
  using Message = v1::StatelessShuffleRequest;
  Message fields;
  fields.mutable_seed()->Add(options.seed.begin(), options.seed.end());
  fields.mutable_key()->Add(options.key.begin(), options.key.end());
  fields.mutable_counter()->Add(options.counter.begin(), options.counter.end());
  fields.set_alg(static_cast<v1::RngAlgorithm>(options.alg));
  fields.set_return_permutation(options.return_permutation);
  return Send<ShuffleResult>(MakeRequest(kShuffle, fields, {{Message::kValueFieldNumber, value}}),
                             Decode<v1::StatelessShuffleResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::MergeDedupData(const DedupVectors& vectors, const Tensor& tuple_mask,
                                   const DedupOptions& options) const
    -> Returns<std::vector<Tensor>> {
  using Message = v1::MergeDedupDataRequest;
  return Send<std::vector<Tensor>>(
      MakeRequest(kMerge, WithSharding<Message>(options),
                  {{Message::kIntegerTensorFieldNumber, vectors.integer_tensor},
                   {Message::kFloatTensorFieldNumber, vectors.float_tensor},
                   {Message::kTupleMaskFieldNumber, tuple_mask}}),
      Decode<v1::MergeDedupDataResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::SplitDedupData(const std::vector<Tensor>& input, const Tensor& tuple_mask,
                                   const DedupOptions& options) const -> Returns<DedupVectors> {
  using Message = v1::SplitDedupDataRequest;
  auto fields = WithSharding<Message>(options);
  fields.set_integer_type(EncodeDType(options.integer_type));
  fields.set_float_type(EncodeDType(options.float_type));
  Request request = MakeRequest(kSplit, fields, {{Message::kTupleMaskFieldNumber, tuple_mask}});
  return Send<DedupVectors>(WithInputList<Message>(std::move(request), input),
                            Decode<v1::SplitDedupDataResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::Hash(const Tensor& input, const HashOptions& options) const -> Returns<Tensor> {
  using Message = v1::HashRequest;
  Message fields;
  fields.set_num_bins(options.num_bins);
  if (options.salt) fields.mutable_salt()->Add(options.salt->begin(), options.salt->end());
  fields.set_modulo(options.modulo);
  Request request = MakeRequest(kHash, fields, {{Message::kInputFieldNumber, input}});
  if (options.mask_value) {
    request.message.AddTensor(Message::kMaskValueFieldNumber, *options.mask_value);
  }
  return Send<Tensor>(std::move(request), kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Cross(const std::vector<Tensor>& input, int64_t num_bins) const
    -> Returns<Tensor> {
  v1::CrossRequest fields;
  fields.set_num_bins(num_bins);
  return Send<Tensor>(WithInputList<v1::CrossRequest>(MakeRequest(kCross, fields), input),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Normalize(const Tensor& input, const Tensor& mean, const Tensor& variance) const
    -> Returns<Tensor> {
  using Message = v1::NormalizeRequest;
  return Send<Tensor>(MakeRequest(kNormalize, Message(),
                                  {{Message::kInputFieldNumber, input},
                                   {Message::kMeanFieldNumber, mean},
                                   {Message::kVarianceFieldNumber, variance}}),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Rescale(const Tensor& input, const Tensor& scale, const Tensor& offset) const
    -> Returns<Tensor> {
  using Message = v1::RescaleRequest;
  return Send<Tensor>(MakeRequest(kRescale, Message(),
                                  {{Message::kInputFieldNumber, input},
                                   {Message::kScaleFieldNumber, scale},
                                   {Message::kOffsetFieldNumber, offset}}),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Encode(const Tensor& input, int64_t num_tokens, EncodeMode mode) const
    -> Returns<Tensor> {
  using Message = v1::EncodeRequest;
  Message fields;
  fields.set_num_tokens(num_tokens);
  fields.set_mode(static_cast<Message::Mode>(mode));
  return Send<Tensor>(MakeRequest(kEncode, fields, {{Message::kInputFieldNumber, input}}),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Tokenize(const Tensor& input, const TokenizeOptions& options) const
    -> Returns<Tensor> {
  using Message = v1::TokenizeRequest;
  Message fields;
  fields.set_lower(options.lower);
  fields.set_strip_punctuation(options.strip_punctuation);
  fields.set_split(static_cast<Message::Split>(options.split));
  fields.mutable_ngrams()->Add(options.ngrams.begin(), options.ngrams.end());
  fields.set_length(options.length);
  return Send<Tensor>(MakeRequest(kTokenize, fields, {{Message::kInputFieldNumber, input}}),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Concat(const std::vector<Tensor>& input, bool flatten) const
    -> Returns<Tensor> {
  v1::ConcatRequest fields;
  fields.set_flatten(flatten);
  return Send<Tensor>(WithInputList<v1::ConcatRequest>(MakeRequest(kConcat, fields), input),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::Cast(const Tensor& input, DType dtype) const -> Returns<Tensor> {
  v1::CastRequest fields;
  fields.set_dtype(EncodeDType(dtype));
  return Send<Tensor>(MakeRequest(kCast, fields, {{v1::CastRequest::kInputFieldNumber, input}}),
                      kDecodeOutput);
}

template <bool kAsync>
auto Calls<kAsync>::EmptyTensorMap(std::string_view map_name, const std::optional<MapSpec>& spec,
                                   const MapOptions& options) const -> Returns<MapInfo> {
  auto fields = ForMap<v1::EmptyTensorMapRequest>(map_name);
  if (spec) *fields.mutable_spec() = wire::EncodeMapSpec(*spec);
  if (options != MapOptions()) *fields.mutable_options() = wire::EncodeMapOptions(options);
  return Send<MapInfo>(MakeRequest(kEmptyMap, fields), Decode<v1::EmptyTensorMapResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapInsert(std::string_view map_name, const Tensor& key,
                                    const Tensor& value) const -> Returns<void> {
  using Message = v1::TensorMapInsertRequest;
  return Send<void>(
      MakeRequest(kInsert, ForMap<Message>(map_name),
                  {{Message::kKeyFieldNumber, key}, {Message::kValueFieldNumber, value}}),
      kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapLookup(std::string_view map_name, const Tensor& key,
                                    std::optional<DType> value_dtype) const -> Returns<Tensor> {
  auto fields = ForMap<v1::TensorMapLookupRequest>(map_name);
  fields.set_value_dtype(EncodeDType(value_dtype));
  return Send<Tensor>(KeyRequest(kLookup, fields, key), Decode<v1::TensorMapLookupResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapErase(std::string_view map_name, const Tensor& key) const
    -> Returns<void> {
  return Send<void>(KeyRequest(kErase, ForMap<v1::TensorMapEraseRequest>(map_name), key),
                    kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapHasKey(std::string_view map_name, const Tensor& key) const
    -> Returns<bool> {
  return Send<bool>(KeyRequest(kHasKey, ForMap<v1::TensorMapHasKeyRequest>(map_name), key),
                    Decode<v1::TensorMapHasKeyResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapSize(std::string_view map_name) const -> Returns<int64_t> {
  return Send<int64_t>(MakeRequest(kSize, ForMap<v1::TensorMapSizeRequest>(map_name)),
                       Decode<v1::TensorMapSizeResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::TensorMapStackKeys(std::string_view map_name,
                                       std::optional<DType> key_dtype) const -> Returns<Tensor> {
  auto fields = ForMap<v1::TensorMapStackKeysRequest>(map_name);
  fields.set_key_dtype(EncodeDType(key_dtype));
  return Send<Tensor>(MakeRequest(kStackKeys, fields), Decode<v1::TensorMapStackKeysResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::BatchInsert(std::string_view map_name, const Tensor& keys,
                                const Tensor& values) const -> Returns<void> {
  using Message = v1::BatchInsertRequest;
  return Send<void>(
      MakeRequest(kBatchInsert, ForMap<Message>(map_name),
                  {{Message::kKeysFieldNumber, keys}, {Message::kValuesFieldNumber, values}}),
      kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::BatchLookup(std::string_view map_name, const Tensor& keys,
                                const BatchLookupOptions& options) const -> Returns<LookupResult> {
  return Send<LookupResult>(BatchLookupRequestFor(map_name, keys, options),
                            Decode<v1::BatchLookupResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::BatchLookupWithPosition(std::string_view map_name, const Tensor& keys,
                                            const BatchLookupOptions& options) const
    -> Returns<PositionedResult> {
  return Send<PositionedResult>(BatchLookupRequestFor(map_name, keys, options),
                                Decode<v1::BatchLookupResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::BatchErase(std::string_view map_name, const Tensor& keys) const
    -> Returns<int64_t> {
  using Message = v1::BatchEraseRequest;
  return Send<int64_t>(
      MakeRequest(kBatchErase, ForMap<Message>(map_name), {{Message::kKeysFieldNumber, keys}}),
      Decode<v1::BatchEraseResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::ApplyChanges(const std::vector<MapChange>& changes,
                                 const StreamPlace& stream) const -> Returns<void> {
  using Message = v1::ApplyChangesRequest;
  Message fields;
  fields.set_position(stream.position);
  if (stream.expected_position) fields.set_expected_position(*stream.expected_position);
  Request request = MakeRequest(kApplyChanges, fields);
  for (const MapChange& change : changes) {
    request.message.AddMessage(Message::kChangesFieldNumber, EncodeChange(change));
  }
  return Send<void>(std::move(request), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::CopyMap(std::string_view source_name, std::string_view target_name) const
    -> Returns<MapInfo> {
  v1::CopyMapRequest fields;
  fields.set_source_name(std::string(source_name));
  fields.set_target_name(std::string(target_name));
  return Send<MapInfo>(MakeRequest(kCopyMap, fields), Decode<v1::CopyMapResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::SwapMaps(const std::vector<SwapPair>& pairs,
                             const SwapMapsOptions& options) const -> Returns<void> {
  v1::SwapMapsRequest fields;
  for (const SwapPair& pair : pairs) {
    v1::SwapMapsRequest::Pair& message = *fields.add_pairs();
    message.set_first_name(pair.first_name);
    message.set_second_name(pair.second_name);
    message.set_expected_first_id(pair.expected_first_id);
  }
  fields.set_allow_spec_change(options.allow_spec_change);
  return Send<void>(MakeRequest(kSwapMaps, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::GetMap(std::string_view map_name) const -> Returns<MapInfo> {
  return Send<MapInfo>(MakeRequest(kGetMap, ForMap<v1::GetMapRequest>(map_name)),
                       Decode<v1::GetMapResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::ListMaps(const std::vector<std::string>& digests) const
    -> Returns<std::vector<MapInfo>> {
  v1::ListMapsRequest fields;
  fields.mutable_digests()->Add(digests.begin(), digests.end());
  return Send<std::vector<MapInfo>>(MakeRequest(kListMaps, fields), Decode<v1::ListMapsResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::DeleteMap(std::string_view map_name, uint64_t expected_map_id) const
    -> Returns<void> {
  auto fields = ForMap<v1::DeleteMapRequest>(map_name);
  fields.set_expected_map_id(expected_map_id);
  return Send<void>(MakeRequest(kDeleteMap, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::ListTables(std::string_view table_name) const
    -> Returns<std::vector<TableInfo>> {
  v1::ListTablesRequest fields;
  fields.set_table_name(std::string(table_name));
  return Send<std::vector<TableInfo>>(MakeRequest(kListTables, fields),
                                      Decode<v1::ListTablesResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::DeleteTable(std::string_view table_name) const -> Returns<void> {
  v1::DeleteTableRequest fields;
  fields.set_table_name(std::string(table_name));
  return Send<void>(MakeRequest(kDeleteTable, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::RunPipeline(std::string_view pipeline_name, const ByName<Tensor>& inputs,
                                const RunOptions& options) const -> Returns<PipelineResult> {
  return Send<PipelineResult>(NamedPipelineRequest(route_, pipeline_name, 0, inputs, options),
                              client_internal::DecodePipelineResult);
}

template <bool kAsync>
auto Calls<kAsync>::RunPipelineVersion(std::string_view pipeline_name, int64_t version,
                                       const ByName<Tensor>& inputs,
                                       const RunOptions& options) const
    -> Returns<VersionedResult> {
  return Send<VersionedResult>(
      NamedPipelineRequest(route_, pipeline_name, version, inputs, options),
      client_internal::DecodePipelineResult);
}

template <bool kAsync>
auto Calls<kAsync>::RunPipeline(const PipelineSpec& pipeline, const ByName<Tensor>& inputs,
                                const RunOptions& options) const -> Returns<PipelineResult> {
  return Send<PipelineResult>(
      client_internal::InlinePipelineRequest(route_, pipeline, inputs, options),
      client_internal::DecodePipelineResult);
}

template <bool kAsync>
auto Calls<kAsync>::ListPipelines(std::string_view pipeline_name) const
    -> Returns<std::vector<PipelineInfo>> {
  return Send<std::vector<PipelineInfo>>(
      ListPipelinesRequest(route_.declared_inputs, pipeline_name, 0),
      [](const Reply& reply) -> absl::StatusOr<std::vector<PipelineInfo>> {
        ASSIGN_OR_RETURN(const std::vector<VersionedPipeline> listed, DecodePipelineList(reply));
        return std::vector<PipelineInfo>(listed.begin(), listed.end());
      });
}

template <bool kAsync>
auto Calls<kAsync>::ListPipelineVersions(std::string_view pipeline_name, int64_t version) const
    -> Returns<std::vector<VersionedPipeline>> {
  return Send<std::vector<VersionedPipeline>>(
      ListPipelinesRequest(route_.declared_inputs, pipeline_name, version),
      client_internal::DecodePipelineList);
}

template <bool kAsync>
auto Calls<kAsync>::PublishPipeline(std::string_view pipeline_name, const PipelineSpec& pipeline,
                                    const PublishOptions& options) const -> Returns<int64_t> {
  return Send<int64_t>(client_internal::PublishRequest(kPublish, pipeline_name, pipeline, options),
                       Decode<v1::PublishPipelineResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::FindCheckKeys(std::string_view pipeline_name, const PipelineSpec& pipeline,
                                  const PublishOptions& options) const -> Returns<ByName<Tensor>> {
  return Send<ByName<Tensor>>(
      client_internal::PublishRequest(kFindCheckKeys, pipeline_name, pipeline, options),
      Decode<v1::FindCheckKeysResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::ActivatePipeline(std::string_view pipeline_name, int64_t version,
                                     int64_t expected_active_version) const -> Returns<void> {
  auto fields = ForPipeline<v1::ActivatePipelineRequest>(pipeline_name, version);
  fields.set_expected_active_version(expected_active_version);
  return Send<void>(MakeRequest(kActivate, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::RollbackPipeline(std::string_view pipeline_name,
                                     int64_t expected_active_version) const -> Returns<int64_t> {
  v1::RollbackPipelineRequest fields;
  fields.set_pipeline_name(std::string(pipeline_name));
  fields.set_expected_active_version(expected_active_version);
  return Send<int64_t>(MakeRequest(kRollback, fields), Decode<v1::RollbackPipelineResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::DeletePipelineVersion(std::string_view pipeline_name, int64_t version) const
    -> Returns<void> {
  const auto fields = ForPipeline<v1::DeletePipelineRequest>(pipeline_name, version);
  return Send<void>(MakeRequest(kDeletePipeline, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::DeletePipeline(std::string_view pipeline_name) const -> Returns<void> {
  auto fields = ForPipeline<v1::DeletePipelineRequest>(pipeline_name, 0);
  fields.set_all_versions(true);
  return Send<void>(MakeRequest(kDeletePipeline, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::PrunePipeline(std::string_view pipeline_name, size_t keep) const
    -> Returns<std::vector<int64_t>> {
  v1::PrunePipelineRequest fields;
  fields.set_pipeline_name(std::string(pipeline_name));
  fields.set_keep(keep);
  return Send<std::vector<int64_t>>(MakeRequest(kPrune, fields), Decode<v1::PrunePipelineResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::DiscardStagedMaps(const std::vector<uint64_t>& map_ids) const -> Returns<void> {
  v1::DiscardStagedMapsRequest fields;
  fields.mutable_map_ids()->Add(map_ids.begin(), map_ids.end());
  return Send<void>(MakeRequest(kDiscardStaged, fields), kDecodeNothing);
}

template <bool kAsync>
auto Calls<kAsync>::GetServerInfo() const -> Returns<ServerInfo> {
  return Send<ServerInfo>(MakeRequest(kServerInfo, v1::GetServerInfoRequest()),
                          Decode<v1::GetServerInfoResponse>);
}

template <bool kAsync>
auto Calls<kAsync>::IsServing() const -> Returns<bool> {
  return Send<bool>(MakeRequest(kHealthCheck, HealthCheckRequest()), Decode<HealthCheckResponse>);
}

template class Calls<false>;
template class Calls<true>;

}  // namespace tensorops
