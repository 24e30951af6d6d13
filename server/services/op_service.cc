#include <algorithm>
#include <span>
#include <vector>

#include "core/ops/bucketize.h"
#include "core/ops/dedup.h"
#include "core/ops/shuffle.h"
#include "server/calls/registration.h"
#include "server/services/services.h"
#include "tensorops/v1/ops.pb.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

template <typename T>
std::span<const T> SpanOf(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

template <typename T>
absl::StatusOr<std::vector<T>> DecodeList(Call& call, std::string_view field,
                                          const google::protobuf::RepeatedField<T>& values) {
  RETURN_IF_ERROR(call.decoder().budget().Charge(field, SpanOf(values).size_bytes()));
  return std::vector<T>(values.begin(), values.end());
}

absl::StatusOr<Tensor> RunBucketize(Call& call, const v1::BucketizeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.decoder().Decode("input", request.input()));
  if (request.column_boundaries().empty()) {
    return Bucketize(call.context(), input, SpanOf(request.boundaries()));
  }
  if (!request.boundaries().empty()) {
    return InvalidArgument("got both boundaries and column_boundaries, but just one is needed");
  }
  std::vector<std::span<const float>> columns;
  for (const auto& column : request.column_boundaries()) columns.push_back(SpanOf(column.values()));
  return BucketizeColumns(call.context(), input, columns);
}

absl::Status HandleBucketize(Call& call, const v1::BucketizeRequest& request,
                             MessageWriter& reply) {
  ASSIGN_OR_RETURN(const Tensor output, RunBucketize(call, request));
  return call.Encode(reply, v1::BucketizeResponse::kOutputFieldNumber, output);
}

absl::StatusOr<ShuffleOptions> DecodeShuffleOptions(Call& call,
                                                    const v1::StatelessShuffleRequest& request) {
  if (!v1::RngAlgorithm_IsValid(request.alg())) {
    return InvalidArgument("alg is {}, but needs to be 1 (Philox), 2 (ThreeFry) or 3 (auto-select)",
                           static_cast<int>(request.alg()));
  }
  const bool threefry = request.alg() == v1::RNG_ALGORITHM_THREEFRY;
  ShuffleOptions options{.alg = threefry ? RngAlgorithm::kThreeFry : RngAlgorithm::kPhilox,
                         .return_permutation = request.return_permutation()};
  ASSIGN_OR_RETURN(options.seed, DecodeList(call, "seed", request.seed()));
  ASSIGN_OR_RETURN(options.key, DecodeList(call, "key", request.key()));
  ASSIGN_OR_RETURN(options.counter, DecodeList(call, "counter", request.counter()));
  return options;
}

absl::Status HandleShuffle(Call& call, const v1::StatelessShuffleRequest& request,
                           MessageWriter& reply) {
  using Response = v1::StatelessShuffleResponse;
  ASSIGN_OR_RETURN(const ShuffleOptions options, DecodeShuffleOptions(call, request));
  ASSIGN_OR_RETURN(const Tensor value, call.decoder().Decode("value", request.value()));
  ASSIGN_OR_RETURN(const ShuffleResult result, StatelessShuffle(call.context(), value, options));
  RETURN_IF_ERROR(call.Encode(reply, Response::kOutputFieldNumber, result.output));
  if (!result.permutation) return absl::OkStatus();
  return call.Encode(reply, Response::kPermutationFieldNumber, *result.permutation);
}

DedupOptions DecodeDedupOptions(const v1::EmbeddingConfig& config) {
  if (!config.spmd_sharding().enabled()) return {};
  return {.spmd_cores = config.spmd_sharding().num_cores_per_replica()};
}

absl::Status HandleMerge(Call& call, const v1::MergeDedupDataRequest& request,
                         MessageWriter& reply) {
  wire::TensorDecoder& decoder = call.decoder();
  DedupVectors vectors;
  ASSIGN_OR_RETURN(vectors.integer_tensor,
                   decoder.Decode("integer_tensor", request.integer_tensor()));
  ASSIGN_OR_RETURN(vectors.float_tensor, decoder.Decode("float_tensor", request.float_tensor()));
  ASSIGN_OR_RETURN(const Tensor mask, decoder.Decode("tuple_mask", request.tuple_mask()));
  ASSIGN_OR_RETURN(
      const std::vector<Tensor> tuple,
      MergeDedupData(call.context(), vectors, mask, DecodeDedupOptions(request.config())));
  for (const Tensor& element : tuple) {
    RETURN_IF_ERROR(call.Encode(reply, v1::MergeDedupDataResponse::kOutputFieldNumber, element));
  }
  return absl::OkStatus();
}

absl::Status HandleSplit(Call& call, const v1::SplitDedupDataRequest& request,
                         MessageWriter& reply) {
  using Response = v1::SplitDedupDataResponse;
  wire::TensorDecoder& decoder = call.decoder();
  DedupOptions options = DecodeDedupOptions(request.config());
  ASSIGN_OR_RETURN(options.integer_type,
                   wire::DecodeOptionalDType("integer_type", request.integer_type()));
  ASSIGN_OR_RETURN(options.float_type,
                   wire::DecodeOptionalDType("float_type", request.float_type()));
  ASSIGN_OR_RETURN(const Tensor mask, decoder.Decode("tuple_mask", request.tuple_mask()));
  const auto count = static_cast<size_t>(request.input_size());
  RETURN_IF_ERROR(decoder.budget().Charge("input", count, sizeof(Tensor)));
  std::vector<Tensor> tuple(count);
  for (size_t i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(
        tuple[i], decoder.Decode(fmt::format("input[{}]", i), request.input(static_cast<int>(i))));
  }
  ASSIGN_OR_RETURN(const DedupVectors vectors,
                   SplitDedupData(call.context(), tuple, mask, options));
  RETURN_IF_ERROR(call.Encode(reply, Response::kIntegerTensorFieldNumber, vectors.integer_tensor));
  return call.Encode(reply, Response::kFloatTensorFieldNumber, vectors.float_tensor);
}

}  // namespace

void AddOpService(Methods& methods) {
  ServiceBuilder service(methods, "tensorops.v1.OpService", wire::ShortLists::kPad);
  service.Unary("Bucketize", Role::kReadOnly, Lane::kQuick, HandleBucketize);
  service.Unary("StatelessShuffle", Role::kReadOnly, Lane::kQuick, HandleShuffle);
  service.Unary("MergeDedupData", Role::kReadOnly, Lane::kQuick, HandleMerge);
  service.Unary("SplitDedupData", Role::kReadOnly, Lane::kQuick, HandleSplit);
}

}  // namespace tensorops::server
