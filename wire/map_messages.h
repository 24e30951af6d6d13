#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "tensorops/map_types.h"
#include "tensorops/v1/maps.pb.h"

// Converts the descriptions of maps to and from their messages.
namespace tensorops::wire {

void EncodeTensorSpec(const TensorSpec& spec, v1::TensorSpec& message);
// Checks only the dtype, which errors call `field`.
absl::StatusOr<TensorSpec> DecodeTensorSpec(std::string_view field, const v1::TensorSpec& message);

v1::MapSpec EncodeMapSpec(const MapSpec& spec);
// Checks only the dtypes; the store judges the shapes.
absl::StatusOr<MapSpec> DecodeMapSpec(const v1::MapSpec& message);

// The `spec` field of a message that has one.
template <typename Message>
absl::StatusOr<std::optional<MapSpec>> DecodeSpecField(const Message& message) {
  if (!message.has_spec()) return std::optional<MapSpec>();
  absl::StatusOr<MapSpec> spec = DecodeMapSpec(message.spec());
  if (!spec.ok()) return spec.status();
  return std::optional(*std::move(spec));
}

v1::MapInfo EncodeMapInfo(const MapInfo& info);
absl::StatusOr<MapInfo> DecodeMapInfo(const v1::MapInfo& message);

}  // namespace tensorops::wire
