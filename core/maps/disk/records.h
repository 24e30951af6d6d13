#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/local/journal.h"

// The keys and values in the database, as docs/contributing/formats.md describes them. Every later
// version must go on reading these. Decoders fail with DATA_LOSS, or as RecordFromJson does.
namespace tensorops::disk {

constexpr char kCatalogKey[] = "catalog";
constexpr char kDefinitionPrefix = 'd';
constexpr char kLogPrefix = 'l';
constexpr char kSnapshotPrefix = 'b';

// The prefix, then each number in big-endian order, so that keys sort as their numbers do.
std::string MakeKey(char prefix, std::initializer_list<uint64_t> numbers);
// The key with one more number.
std::string ExtendKey(std::string key, uint64_t number);
// The first number of a key; zero if it has none.
uint64_t MapIdOfKey(std::string_view key);
std::string DefinitionKey(uint64_t definition_id);

std::string EncodeMutation(const Mutation& mutation);
// The result has its own copy of the rows.
absl::StatusOr<Mutation> DecodeMutation(std::string_view record, RowLayout layout);

// One write of a map's log.
struct LoggedWrite {
  // In the order in which they apply.
  std::vector<Mutation> mutations = {};
  // For a part of an ApplyChanges: its position or zero, and all the parts, this one among them.
  uint64_t position = 0;
  std::vector<WriteAddress> parts = {};
};

// For one of `parts`.
std::string EncodeChange(const Column& erased_keys, const Rows& inserts, uint64_t position,
                         std::span<const WriteAddress> parts);
// Takes what either encoder gives.
absl::StatusOr<LoggedWrite> DecodeWrite(std::string_view record, RowLayout layout);

// Without the pipelines' definitions.
std::string EncodeCatalog(const StoredCatalog& catalog);
absl::StatusOr<StoredCatalog> DecodeCatalog(std::string_view record);

}  // namespace tensorops::disk
