#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

// The fields of the catalogue's hash in Redis.
namespace tensorops::redis {

inline constexpr std::string_view kNamePrefix = "map:";
inline constexpr std::string_view kUnnamedPrefix = "unnamed:";
inline constexpr std::string_view kPipelinePrefix = "pipeline:";
inline constexpr std::string_view kDefinitionPrefix = "definition:";
inline constexpr std::string_view kTablePrefix = "table:";
inline constexpr std::string_view kStatePrefix = "state:";
inline constexpr std::string_view kStampField = "pipelines";
inline constexpr std::string_view kHeadField = "head";
// Counts the changes to the catalogue.
inline constexpr std::string_view kRevisionField = "revision";
// The receipt of the last change. Unlike a revision, it never comes again after a failover.
inline constexpr std::string_view kChangeField = "change";
// Any write raises the layout to this, in which all maps follow the log.
inline constexpr int kStoredVersionOfStates = 2;
// The values of a map without a name. The last is followed by its record.
inline constexpr char kImporting[] = "importing";
inline constexpr char kRetired[] = "retired";
inline constexpr std::string_view kStaged = "staged ";

// The same for as long as the named and the staged maps are. Empty if Redis cannot vouch for that.
inline std::string ListingMark(uint64_t revision, std::string_view change) {
  return change.empty() ? "" : fmt::format("{} {}", revision, change);
}

inline std::string UnnamedField(uint64_t map_id) {
  return fmt::format("{}{}", kUnnamedPrefix, map_id);
}
inline std::string StateField(uint64_t map_id) { return fmt::format("{}{}", kStatePrefix, map_id); }
inline std::string DefinitionField(uint64_t id) {
  return fmt::format("{}{}", kDefinitionPrefix, id);
}

}  // namespace tensorops::redis
