#include "wire/map_messages.h"

#include <google/protobuf/util/time_util.h>

#include "core/base/status.h"
#include "wire/tensor_decoder.h"

namespace tensorops::wire {
void EncodeTensorSpec(const TensorSpec& spec, v1::TensorSpec& message) {
  message.set_dtype(static_cast<v1::DataType>(spec.dtype));
  message.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
}

absl::StatusOr<TensorSpec> DecodeTensorSpec(std::string_view field, const v1::TensorSpec& message) {
  ASSIGN_OR_RETURN(const DType dtype, DecodeDType(field, message.dtype()));
  return TensorSpec{dtype, Shape(message.shape().begin(), message.shape().end())};
}

v1::MapSpec EncodeMapSpec(const MapSpec& spec) {
  v1::MapSpec message;
  EncodeTensorSpec(spec.key, *message.mutable_key());
  EncodeTensorSpec(spec.value, *message.mutable_value());
  return message;
}

absl::StatusOr<MapSpec> DecodeMapSpec(const v1::MapSpec& message) {
  MapSpec spec;
  ASSIGN_OR_RETURN(spec.key, DecodeTensorSpec("spec.key.dtype", message.key()));
  ASSIGN_OR_RETURN(spec.value, DecodeTensorSpec("spec.value.dtype", message.value()));
  return spec;
}

v1::MapOptions EncodeMapOptions(const MapOptions& options) {
  v1::MapOptions message;
  message.set_encoding(static_cast<v1::RowEncoding>(options.encoding));
  message.set_read_only(options.read_only);
  if (options.time_to_live) {
    absl::Duration fraction;
    message.mutable_time_to_live()->set_seconds(
        absl::IDivDuration(*options.time_to_live, absl::Seconds(1), &fraction));
    message.mutable_time_to_live()->set_nanos(
        static_cast<int32_t>(absl::ToInt64Nanoseconds(fraction)));
  }
  return message;
}

absl::StatusOr<MapOptions> DecodeMapOptions(const v1::MapOptions& message) {
  if (!v1::RowEncoding_IsValid(message.encoding()) ||
      !v1::MapOptions::GetReflection()->GetUnknownFields(message).empty()) {
    return absl::UnimplementedError(
        "options has a field or a value that this release does not know");
  }
  MapOptions options = {.encoding = static_cast<RowEncoding>(message.encoding()),
                        .read_only = message.read_only()};
  if (message.has_time_to_live()) {
    options.time_to_live = absl::Seconds(message.time_to_live().seconds()) +
                           absl::Nanoseconds(message.time_to_live().nanos());
  }
  return options;
}

v1::MapInfo EncodeMapInfo(const MapInfo& info) {
  v1::MapInfo message;
  message.set_name(info.name);
  if (info.spec) *message.mutable_spec() = EncodeMapSpec(*info.spec);
  message.set_map_id(info.map_id);
  message.set_size(info.size);
  message.set_bytes(info.bytes);
  *message.mutable_create_time() =
      google::protobuf::util::TimeUtil::NanosecondsToTimestamp(absl::ToUnixNanos(info.create_time));
  if (info.options != MapOptions()) *message.mutable_options() = EncodeMapOptions(info.options);
  message.set_digest(info.digest);
  message.set_position(info.position);
  return message;
}

absl::StatusOr<MapInfo> DecodeMapInfo(const v1::MapInfo& message) {
  MapInfo info{.name = message.name(),
               .map_id = message.map_id(),
               .size = message.size(),
               .bytes = message.bytes(),
               .create_time = absl::FromUnixSeconds(message.create_time().seconds()) +
                              absl::Nanoseconds(message.create_time().nanos()),
               .options = DecodeMapOptions(message.options()).value_or(MapOptions()),
               .digest = message.digest(),
               .position = message.position()};
  ASSIGN_OR_RETURN(info.spec, DecodeSpecField(message));
  return info;
}

}  // namespace tensorops::wire
