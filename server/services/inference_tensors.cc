#include "server/services/inference_tensors.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/packed_strings.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "wire/inference_types.h"

namespace tensorops::server {
namespace {

using inference::InferTensorContents;

size_t ValuesIn(const InferTensorContents& contents) {
  size_t values = 0;
  for (const int size : {contents.bool_contents_size(), contents.int_contents_size(),
                         contents.int64_contents_size(), contents.uint_contents_size(),
                         contents.uint64_contents_size(), contents.fp32_contents_size(),
                         contents.fp64_contents_size(), contents.bytes_contents_size()}) {
    values += static_cast<size_t>(size);
  }
  return values;
}

// Calls `use(name, values)` with the list that holds elements of type T.
template <typename T, typename Use>
absl::StatusOr<Tensor> WithList(const InferTensorContents& contents, Use use) {
  if constexpr (std::is_same_v<T, bool>) {
    return use("bool_contents", contents.bool_contents());
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return use("int64_contents", contents.int64_contents());
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    return use("uint64_contents", contents.uint64_contents());
  } else if constexpr (kIsInteger<T> && std::is_signed_v<T>) {
    return use("int_contents", contents.int_contents());
  } else if constexpr (kIsInteger<T>) {
    return use("uint_contents", contents.uint_contents());
  } else if constexpr (std::is_same_v<T, float>) {
    return use("fp32_contents", contents.fp32_contents());
  } else if constexpr (std::is_same_v<T, double>) {
    return use("fp64_contents", contents.fp64_contents());
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return use("bytes_contents", contents.bytes_contents());
  } else {
    return InvalidArgument("FP16 and BF16 need raw_input_contents");
  }
}

template <typename T>
absl::StatusOr<Tensor> DecodeList(const InferTensorContents& contents, const Shape& shape,
                                  size_t size, wire::TensorDecoder& decoder) {
  return WithList<T>(
      contents, [&](std::string_view list, const auto& values) -> absl::StatusOr<Tensor> {
        const auto given = static_cast<size_t>(values.size());
        if (given != ValuesIn(contents)) {
          return InvalidArgument("its datatype needs all its values in {}", list);
        }
        if (given != size) {
          return InvalidArgument("{} has {} elements, but the shape {} needs {}", list, given,
                                 ShapeText(shape), size);
        }
        ASSIGN_OR_RETURN(TensorBuilder tensor,
                         TensorBuilder::Create(list, DTypeOf<T>(), shape, decoder.budget()));
        T* element = tensor.values<T>().data();
        for (const auto& value : values) {
          if constexpr (kIsInteger<T>) {
            if (!ConvertNumber<T>(value)) {
              return InvalidArgument("{} has {}, which its datatype cannot hold", list, value);
            }
          }
          *element++ = static_cast<T>(value);
        }
        if constexpr (std::is_same_v<T, std::string_view>) {
          return std::move(tensor).Finish(decoder.message_owner());
        }
        return std::move(tensor).Finish();
      });
}

absl::StatusOr<Tensor> DecodeRaw(const PrivateCopy& contents, DType dtype, Shape shape, size_t size,
                                 wire::TensorDecoder& decoder) {
  constexpr std::string_view kField = "raw_input_contents";
  const std::string_view raw = contents.bytes;
  if (dtype != DType::kString) {
    return Tensor::FromBytes(dtype, std::move(shape), raw, contents.owner);
  }
  if (size <= raw.size() / sizeof(uint32_t)) {
    ASSIGN_OR_RETURN(TensorBuilder strings,
                     TensorBuilder::Create(kField, dtype, shape, decoder.budget()));
    if (ReadStrings(raw, strings.values<std::string_view>())) {
      return std::move(strings).Finish(contents.owner);
    }
  }
  return InvalidArgument(
      "its {} raw bytes are not the {} strings of the shape {}, each after its four-byte length",
      raw.size(), size, ShapeText(shape));
}

}  // namespace

ValueSpec SpecOf(const inference::ModelInferRequest::InferInputTensor& input) {
  const absl::StatusOr<DType> dtype = wire::DTypeOfInferenceName(input.datatype());
  if (!dtype.ok()) return {};
  return {*dtype, Shape(input.shape().begin(), input.shape().end())};
}

absl::StatusOr<Tensor> DecodeInferInput(const inference::ModelInferRequest::InferInputTensor& input,
                                        const PrivateCopy* raw, wire::TensorDecoder& decoder) {
  ASSIGN_OR_RETURN(const DType dtype, wire::DTypeOfInferenceName(input.datatype()));
  ASSIGN_OR_RETURN(Shape shape, wire::DecodeSizes(input.shape()));
  ASSIGN_OR_RETURN(const size_t size, CountElements(shape));
  if (raw == nullptr) {
    return VisitDType(dtype, [&]<typename T>(T) {
      return DecodeList<T>(input.contents(), shape, size, decoder);
    });
  }
  if (ValuesIn(input.contents()) != 0) {
    return InvalidArgument("it has both contents and raw or shared ones, but needs just one");
  }
  return DecodeRaw(*raw, dtype, std::move(shape), size, decoder);
}

absl::Status EncodeInferOutput(const std::string& name, const Tensor& tensor,
                               const RegionPart& buffer, wire::MessageWriter& reply,
                               Budget& budget) {
  using Response = inference::ModelInferResponse;
  Response::InferOutputTensor output;
  output.set_name(name);
  ASSIGN_OR_RETURN(*output.mutable_datatype(), wire::InferenceTypeName(tensor.dtype()));
  output.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());

  const size_t bytes = PackedBytes(tensor);
  if (buffer.region != nullptr && bytes > buffer.bytes.size()) {
    return InvalidArgument("shared_memory_byte_size is {}, but {} needs {}", buffer.bytes.size(),
                           TypeText(tensor), bytes);
  }
  wire::MessageWriter::Piece raw = {tensor.bytes(), std::make_shared<Tensor>(tensor)};
  Budget already_charged;
  const bool is_text = tensor.dtype() == DType::kString;
  if (is_text) {
    RETURN_IF_ERROR(budget.Charge("the reply", bytes));
    const auto packed = std::make_shared<std::string>();
    packed->reserve(bytes);
    AppendStrings(*packed, tensor.values<std::string_view>());
    raw = {*packed, packed};
  }
  Budget& raw_budget = is_text ? already_charged : budget;
  if (buffer.region != nullptr) {
    RETURN_IF_ERROR(raw_budget.Count("the reply", bytes));
    if (bytes != 0 && raw.bytes.data() != buffer.bytes.data()) {
      std::memmove(buffer.bytes.data(), raw.bytes.data(), bytes);
    }
    RETURN_IF_ERROR(buffer.region->CheckIntact());
    NameRegionPart({buffer.region, buffer.bytes.first(bytes)}, *output.mutable_parameters());
    raw = {};
  }
  reply.AddMessage(Response::kOutputsFieldNumber, wire::MessageWriter(output));
  return reply.AddBytes(Response::kRawOutputContentsFieldNumber, std::move(raw), raw_budget);
}

}  // namespace tensorops::server
