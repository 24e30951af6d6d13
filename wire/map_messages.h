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
// Checks only the dtypes; the store checks the shapes.
absl::StatusOr<MapSpec> DecodeMapSpec(const v1::MapSpec& message);

// The `spec` field of a message that has one.
template <typename Message>
absl::StatusOr<std::optional<MapSpec>> DecodeSpecField(const Message& message) {
  if (!message.has_spec()) return std::optional<MapSpec>();
  absl::StatusOr<MapSpec> spec = DecodeMapSpec(message.spec());
  if (!spec.ok()) return spec.status();
  return std::optional(*std::move(spec));
}

v1::MapOptions EncodeMapOptions(const MapOptions& options);
// UNIMPLEMENTED for an option, or a value of one, that this release does not know.
absl::StatusOr<MapOptions> DecodeMapOptions(const v1::MapOptions& message);

// The `options` field of a message that has one.
template <typename Message>
absl::StatusOr<std::optional<MapOptions>> DecodeOptionsField(const Message& message) {
  if (!message.has_options()) return std::optional<MapOptions>();
  const absl::StatusOr<MapOptions> options = DecodeMapOptions(message.options());
  if (!options.ok()) return options.status();
  return std::optional(*options);
}

v1::MapInfo EncodeMapInfo(const MapInfo& info);
// Passes over options that this release does not know, so that such a map can still be listed.
absl::StatusOr<MapInfo> DecodeMapInfo(const v1::MapInfo& message);

}  // namespace tensorops::wire
