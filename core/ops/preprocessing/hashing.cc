#include <farmhash.h>
#include <fmt/format.h>
#include <highwayhash/sip_hash.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/ops/preprocessing/ops.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"

namespace tensorops {
namespace {

constexpr size_t kHashesPerPiece = 8 * 1024;
// Where tf.sparse.cross_hashed starts.
constexpr uint64_t kCrossSeed = 0xDECAFCAFFE;

template <typename T>
constexpr bool kIsText = std::is_same_v<T, std::string_view>;

absl::Status CheckBins(int64_t num_bins) {
  if (num_bins > 0) return absl::OkStatus();
  return InvalidArgument("num_bins is {}, but must be 1 or more", num_bins);
}

bool CanHash(std::optional<DType> dtype) {
  return !dtype || dtype == DType::kString || IsInteger(*dtype);
}

// Nothing if no T has the mask's value.
template <typename T>
std::optional<T> MaskAs(const Tensor& mask) {
  if constexpr (kIsText<T>) {
    return mask.values<T>()[0];
  } else {
    return VisitDType(mask.dtype(), [&]<typename Own>(Own) -> std::optional<T> {
      if constexpr (kIsInteger<Own>) {
        const Own value = mask.values<Own>()[0];
        if (std::in_range<T>(value)) return static_cast<T>(value);
      }
      return std::nullopt;
    });
  }
}

uint64_t HashOfText(std::string_view text, const HashOptions& options) {
  if (!options.salt) return util::Fingerprint64(text.data(), text.size());
  const highwayhash::SipHashState::Key key = {(*options.salt)[0], (*options.salt)[1]};
  // SipHash passes the pointer to memcpy even for no bytes, so it must not be null.
  return highwayhash::SipHash(key, text.empty() ? "" : text.data(), text.size());
}

template <typename T>
uint64_t BinOf(T value, uint64_t bins, const HashOptions& options) {
  if constexpr (kIsText<T>) {
    return HashOfText(value, options) % bins;
  } else {
    const std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t> wide = +value;
    if (!options.modulo) {
      const fmt::format_int digits(wide);
      return HashOfText({digits.data(), digits.size()}, options) % bins;
    }
    const auto bits = static_cast<uint64_t>(wide);
    // The complement of a negative x is -x - 1.
    return std::cmp_less(wide, 0) ? bins - 1 - ~bits % bins : bits % bins;
  }
}

template <typename T>
void HashRange(std::span<const T> values, const HashOptions& options, int64_t* output) {
  // With one bin, there is none to keep for the mask.
  const bool masks = options.mask_value && options.num_bins > 1;
  const std::optional<T> mask = masks ? MaskAs<T>(*options.mask_value) : std::nullopt;
  const uint64_t first = masks ? 1 : 0;
  const uint64_t bins = static_cast<uint64_t>(options.num_bins) - first;
  for (const T value : values) {
    *output++ = value == mask ? 0 : static_cast<int64_t>(first + BinOf(value, bins, options));
  }
}

// TensorFlow's FingerprintCat64, which FarmHash does not have: a round of MurmurHash64A.
uint64_t ChainFingerprints(uint64_t chain, uint64_t next) {
  constexpr uint64_t kMultiplier = 0xc6a4a7935bd1e995;
  const auto mix = [](uint64_t bits) { return bits ^ (bits >> 47); };
  const uint64_t joined = chain ^ kMultiplier ^ (mix(next * kMultiplier) * kMultiplier);
  return mix(mix(joined * kMultiplier) * kMultiplier);
}

void ChainRange(const Tensor& input, size_t first, std::span<uint64_t> chains) {
  VisitDType(input.dtype(), [&]<typename T>(T) {
    const T* value = input.values<T>().data() + first;
    for (uint64_t& chain : chains) {
      if constexpr (kIsText<T>) {
        chain = ChainFingerprints(chain, util::Fingerprint64(value->data(), value->size()));
      } else if constexpr (kIsInteger<T>) {
        chain = ChainFingerprints(chain, static_cast<uint64_t>(+*value));
      }
      ++value;
    }
  });
}

}  // namespace

absl::StatusOr<ValueSpec> HashType(const ValueSpec& input, const ValueSpec& mask_value,
                                   const HashOptions& options) {
  RETURN_IF_ERROR(CheckBins(options.num_bins));
  if (!CanHash(input.dtype)) {
    return InvalidArgument("input is {}, but must be strings or integers", DTypeName(*input.dtype));
  }
  if (options.modulo && input.dtype == DType::kString) {
    return InvalidArgument("input is DT_STRING, but modulo needs integers");
  }
  if (options.modulo && options.salt) {
    return InvalidArgument("got both salt and modulo, but modulo has no hash to salt");
  }
  if (!CanHash(mask_value.dtype) || (mask_value.dtype && input.dtype &&
                                     IsInteger(*mask_value.dtype) != IsInteger(*input.dtype))) {
    return InvalidArgument("mask_value is {}, but must be a string or an integer, as the input is",
                           DTypeName(*mask_value.dtype));
  }
  if (mask_value.shape && !mask_value.shape->empty()) {
    return InvalidArgument("mask_value has the shape {}, but must be a scalar",
                           ShapeText(*mask_value.shape));
  }
  return ValueSpec{DType::kInt64, input.shape};
}

absl::StatusOr<Tensor> Hash(OpContext& context, const Tensor& input, const HashOptions& options) {
  const ValueSpec mask = options.mask_value ? ValueSpec::Of(*options.mask_value) : ValueSpec();
  RETURN_IF_ERROR(HashType(ValueSpec::Of(input), mask, options).status());
  RETURN_IF_ERROR(context.budget().AnnounceRead(TextBytes(input), 1));
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", DType::kInt64, input.shape(), context.budget()));
  RETURN_IF_ERROR(context.ForRanges(input.size(), kHashesPerPiece, [&](size_t begin, size_t end) {
    VisitDType(input.dtype(), [&]<typename T>(T) {
      if constexpr (kIsText<T> || kIsInteger<T>) {
        HashRange(input.values<T>().subspan(begin, end - begin), options,
                  &output.values<int64_t>()[begin]);
      }
    });
  }));
  return std::move(output).Finish();
}

absl::StatusOr<ValueSpec> CrossType(size_t inputs, ValueSpecAt input, int64_t num_bins) {
  RETURN_IF_ERROR(CheckBins(num_bins));
  if (inputs < 2) return InvalidArgument("input needs 2 or more tensors, but has {}", inputs);
  std::optional<Shape> shape;
  for (size_t i = 0; i < inputs; ++i) {
    const ValueSpec one = input(i);
    if (!CanHash(one.dtype)) {
      return InvalidArgument("input[{}] is {}, but must be strings or integers", i,
                             DTypeName(*one.dtype));
    }
    if (!shape) {
      shape = one.shape;
    } else if (one.shape && !MergeSizes(*shape, *one.shape)) {
      return InvalidArgument("input[{}] has the shape {}, but those before it have {}", i,
                             ShapeText(*one.shape), ShapeText(*shape));
    }
  }
  return ValueSpec{DType::kInt64, std::move(shape)};
}

absl::StatusOr<Tensor> Cross(OpContext& context, std::span<const Tensor> inputs, int64_t num_bins) {
  const auto spec_of = [&](size_t i) { return ValueSpec::Of(inputs[i]); };
  RETURN_IF_ERROR(CrossType(inputs.size(), spec_of, num_bins).status());
  for (const Tensor& input : inputs) {
    RETURN_IF_ERROR(context.budget().AnnounceRead(input.bytes().size() + TextBytes(input), 1));
  }
  ASSIGN_OR_RETURN(
      TensorBuilder output,
      TensorBuilder::Create("output", DType::kInt64, inputs[0].shape(), context.budget()));
  const size_t grain = kHashesPerPiece / inputs.size() + 1;
  RETURN_IF_ERROR(context.ForRanges(output.size(), grain, [&](size_t begin, size_t end) {
    const std::span chains(reinterpret_cast<uint64_t*>(output.data()) + begin, end - begin);
    std::fill(chains.begin(), chains.end(), kCrossSeed);
    for (const Tensor& input : inputs) ChainRange(input, begin, chains);
    for (uint64_t& chain : chains) chain %= static_cast<uint64_t>(num_bins);
  }));
  return std::move(output).Finish();
}

}  // namespace tensorops
