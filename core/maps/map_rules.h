#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/map_record.h"
#include "tensorops/map_types.h"

// The rules for names, specs, replacement and swaps, which are the same in every store.
namespace tensorops {

constexpr size_t kMaxMapNameLength = 128;

bool IsMapName(std::string_view name);
absl::Status CheckMapName(std::string_view field, std::string_view name);
absl::Status CheckMapSpec(const std::optional<MapSpec>& spec);
absl::Status CheckDigest(std::string_view digest);
// All but its spec and its options.
absl::Status CheckImportHeader(const ImportHeader& header);

// For messages.
std::string SpecText(const std::optional<MapSpec>& spec);

ImportHeader HeaderOfStagedCopy(const MapInfo& source);

absl::Status MapAbsent(std::string_view name);

// `current` is what `name` holds, or null. An `expected_id` of zero accepts anything.
absl::Status CheckExpectedId(std::string_view name, const MapRecord* current, uint64_t expected_id);

// Whether an import may be published over `current`, which is null if the name is free.
absl::Status CheckPublish(const ImportHeader& header, const MapRecord* current);

// The names in the pairs, if all are valid and none is there twice.
absl::StatusOr<std::vector<std::string>> NamesToSwap(std::span<const SwapPair> pairs);

// `find` gives what a name holds, or null.
absl::Status CheckSwap(std::span<const SwapPair> pairs, bool allow_spec_change,
                       absl::FunctionRef<const MapRecord*(std::string_view)> find);

}  // namespace tensorops
