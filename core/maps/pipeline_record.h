#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/shared_map.h"
#include "tensorops/map_types.h"

// What every store writes down about a published pipeline.
namespace tensorops {

// The least that a store must have to hold one, or a digest. map_record.h explains stored versions.
constexpr int kStoredVersionOfPipelines = 2;

// What a version computes. To a store it is only bytes. Thread-safe.
class PipelineDefinition {
 public:
  explicit PipelineDefinition(std::string bytes) : bytes_(std::move(bytes)) {}

  const std::string& bytes() const { return bytes_; }

  // The result of the first call's `prepare`, which lasts as long as the definition. Every call
  // must name the same type.
  template <typename Prepared>
  const Prepared& PrepareOnce(absl::FunctionRef<Prepared()> prepare) const {
    std::call_once(once_, [&] {
      prepared_ = std::make_shared<const Prepared>(prepare());
      is_prepared_ = true;
    });
    return *static_cast<const Prepared*>(prepared_.get());
  }
  // Whether PrepareOnce would return at once.
  bool is_prepared() const { return is_prepared_; }

 private:
  const std::string bytes_;
  mutable std::once_flag once_;
  mutable std::shared_ptr<const void> prepared_;
  mutable std::atomic<bool> is_prepared_ = false;
};

// While a version exists, each map that it binds by id keeps its name, and each name that it
// follows keeps a map of the same spec.
struct MapBinding {
  bool is_followed() const { return id == 0; }

  // What the definition calls the map.
  std::string alias;
  std::string name;
  // Zero if the version follows the name, whatever it stands for at each call.
  uint64_t id = 0;
  // Whether the map was staged for a pipeline, and so is deleted with the last version that has it.
  bool owned = false;
  // Only of a name that a published version follows.
  std::optional<MapSpec> spec = {};

  friend bool operator==(const MapBinding&, const MapBinding&) = default;
};

struct PipelineVersion {
  bool follows_names() const;

  int64_t number = 0;
  // Stores keep the definition under this id, apart from the records, which they write often.
  uint64_t definition_id = 0;
  std::shared_ptr<const PipelineDefinition> definition = {};
  std::vector<MapBinding> maps = {};

  friend bool operator==(const PipelineVersion&, const PipelineVersion&) = default;
};

struct PipelineRecord {
  // Null if there is none.
  const PipelineVersion* Find(int64_t number) const;

  // In ascending order. A record without any is no pipeline, and stays only for `last_number`.
  std::vector<PipelineVersion> versions = {};
  // Zero for none.
  int64_t active = 0;
  // The highest that was ever used.
  int64_t last_number = 0;
  // What rollbacks return to: the other versions that have been active, the most recent last. One
  // that was rolled back from is not among them.
  std::vector<int64_t> previous = {};

  friend bool operator==(const PipelineRecord&, const PipelineRecord&) = default;
};

using PipelineRecords = SharedMap<PipelineRecord>;
// By id.
using PipelineDefinitions = std::map<uint64_t, std::shared_ptr<const PipelineDefinition>>;

// These two are NOT_FOUND if there is none. A `number` of zero is the active version.
absl::StatusOr<const PipelineRecord*> FindPipelineRecord(const PipelineRecords& pipelines,
                                                         std::string_view name);
absl::StatusOr<const PipelineVersion*> FindVersion(const PipelineRecords& pipelines,
                                                   std::string_view name, int64_t number);

// INVALID_ARGUMENT unless the record's version numbers agree with each other.
absl::Status CheckVersionNumbers(const PipelineRecord& record);
// `previous` for a record that was stored without it: every version below the active one.
std::vector<int64_t> PreviousByNumber(const PipelineRecord& record);

// The ids of the maps that are deleted with the last version that has them.
absl::flat_hash_set<uint64_t> OwnedIds(const PipelineRecords& pipelines);
// They point into `pipelines`.
absl::flat_hash_set<std::string_view> FollowedNames(const PipelineRecords& pipelines);
// A sentence for each owned map that serves as more than one table.
std::vector<std::string> DescribeSharedTables(const PipelineRecords& pipelines);

PipelineDefinitions DefinitionsOf(const PipelineRecords& pipelines);
// `record` may be null.
PipelineDefinitions DefinitionsOf(const PipelineRecord* record);

// Without the definitions. Decoding gives DATA_LOSS for a malformed record.
nlohmann::json PipelineToJson(const PipelineRecord& record);
absl::StatusOr<PipelineRecord> PipelineFromJson(const nlohmann::json& object);
// Completes decoded records. DATA_LOSS if a definition is missing.
absl::Status AttachDefinitions(const PipelineDefinitions& definitions, PipelineRecords& pipelines);

}  // namespace tensorops
