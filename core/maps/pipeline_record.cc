#include "core/maps/pipeline_record.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/base/status.h"
#include "core/maps/map_record.h"

namespace tensorops {
namespace {

absl::Status MalformedPipelineRecord(std::string_view detail) {
  return Error(absl::StatusCode::kDataLoss, "the catalogue has a malformed pipeline: {}",
               Quoted(detail));
}

PipelineVersion VersionFromJson(const nlohmann::json& object) {
  PipelineVersion version{.number = JsonInteger<int64_t>(object.at("number")),
                          .definition_id = JsonInteger<uint64_t>(object.at("definition"))};
  for (const nlohmann::json& map : object.at("maps")) {
    version.maps.push_back({.alias = map.at("alias").get<std::string>(),
                            .name = map.at("name").get<std::string>(),
                            .id = JsonInteger<uint64_t>(map.at("id")),
                            .owned = map.at("owned").get<bool>(),
                            .spec = SpecFromJson(map)});
  }
  return version;
}

}  // namespace

bool PipelineVersion::follows_names() const {
  return std::ranges::any_of(maps, &MapBinding::is_followed);
}

const PipelineVersion* PipelineRecord::Find(int64_t number) const {
  // The newest are the most used.
  const auto version =
      std::find_if(versions.rbegin(), versions.rend(),
                   [&](const PipelineVersion& candidate) { return candidate.number == number; });
  return version == versions.rend() ? nullptr : &*version;
}

absl::StatusOr<const PipelineRecord*> FindPipelineRecord(const PipelineRecords& pipelines,
                                                         std::string_view name) {
  const PipelineRecord* const record = pipelines.Find(name);
  if (record != nullptr && !record->versions.empty()) return record;
  return Error(absl::StatusCode::kNotFound, "there is no pipeline {}, published or in --pipelines",
               Quoted(name));
}

absl::StatusOr<const PipelineVersion*> FindVersion(const PipelineRecords& pipelines,
                                                   std::string_view name, int64_t number) {
  ASSIGN_OR_RETURN(const PipelineRecord* const record, FindPipelineRecord(pipelines, name));
  if (const PipelineVersion* version = record->Find(number == 0 ? record->active : number)) {
    return version;
  }
  return Error(absl::StatusCode::kNotFound,
               "pipeline {} has no {}; its oldest is {} and its newest {}", Quoted(name),
               number == 0 ? "active version" : fmt::format("version {}", number),
               record->versions.front().number, record->versions.back().number);
}

absl::Status CheckVersionNumbers(const PipelineRecord& record) {
  std::set<int64_t> inactive;
  int64_t highest = 0;
  for (const PipelineVersion& version : record.versions) {
    if (version.number <= highest) return InvalidArgument("its versions do not ascend from 1");
    highest = version.number;
    if (highest != record.active) inactive.insert(highest);
  }
  if (highest > record.last_number || (record.active != 0 && !record.Find(record.active))) {
    return InvalidArgument("its last or its active version does not fit its versions");
  }
  for (const int64_t number : record.previous) {
    if (inactive.erase(number) == 0) {
      return InvalidArgument("its order of activations does not fit its versions");
    }
  }
  return absl::OkStatus();
}

std::vector<int64_t> PreviousByNumber(const PipelineRecord& record) {
  std::vector<int64_t> numbers;
  for (const PipelineVersion& version : record.versions) {
    if (version.number < record.active) numbers.push_back(version.number);
  }
  return numbers;
}

absl::flat_hash_set<uint64_t> OwnedIds(const PipelineRecords& pipelines) {
  absl::flat_hash_set<uint64_t> ids;
  for (const auto& [name, record] : pipelines) {
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        if (map.owned) ids.insert(map.id);
      }
    }
  }
  return ids;
}

absl::flat_hash_set<std::string_view> FollowedNames(const PipelineRecords& pipelines) {
  absl::flat_hash_set<std::string_view> names;
  for (const auto& [name, record] : pipelines) {
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        if (map.is_followed()) names.insert(map.name);
      }
    }
  }
  return names;
}

std::vector<std::string> DescribeSharedTables(const PipelineRecords& pipelines) {
  std::map<std::string, std::vector<std::string>> tables_by_map;
  for (const auto& [name, record] : pipelines) {
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        if (!map.owned) continue;
        tables_by_map[map.name].push_back(
            fmt::format("{} of {} version {}", map.alias, name, version.number));
      }
    }
  }
  std::vector<std::string> sentences;
  for (const auto& [name, tables] : tables_by_map) {
    if (tables.size() < 2) continue;
    sentences.push_back(
        fmt::format("map {} serves as {} tables, so a write to it changes them all: {}; publish "
                    "their bundles again to give each table a map of its own",
                    name, tables.size(), absl::StrJoin(tables, ", ")));
  }
  return sentences;
}

PipelineDefinitions DefinitionsOf(const PipelineRecords& pipelines) {
  PipelineDefinitions definitions;
  for (const auto& [name, record] : pipelines) definitions.merge(DefinitionsOf(&record));
  return definitions;
}

PipelineDefinitions DefinitionsOf(const PipelineRecord* record) {
  PipelineDefinitions definitions;
  if (record == nullptr) return definitions;
  for (const PipelineVersion& version : record->versions) {
    definitions[version.definition_id] = version.definition;
  }
  return definitions;
}

nlohmann::json PipelineToJson(const PipelineRecord& record) {
  nlohmann::json versions = nlohmann::json::array();
  for (const PipelineVersion& version : record.versions) {
    nlohmann::json maps = nlohmann::json::array();
    for (const MapBinding& map : version.maps) {
      maps.push_back(
          {{"alias", map.alias}, {"name", map.name}, {"id", map.id}, {"owned", map.owned}});
      AddSpecToJson(map.spec, maps.back());
    }
    versions.push_back({{"number", version.number},
                        {"definition", version.definition_id},
                        {"maps", std::move(maps)}});
  }
  return {{"versions", std::move(versions)},
          {"active", record.active},
          {"last", record.last_number},
          {"previous", record.previous}};
}

absl::StatusOr<PipelineRecord> PipelineFromJson(const nlohmann::json& object) {
  PipelineRecord record;
  try {
    record.active = JsonInteger<int64_t>(object.at("active"));
    record.last_number = JsonInteger<int64_t>(object.at("last"));
    for (const nlohmann::json& version : object.at("versions")) {
      record.versions.push_back(VersionFromJson(version));
    }
    if (object.contains("previous")) {
      for (const nlohmann::json& number : object.at("previous")) {
        record.previous.push_back(JsonInteger<int64_t>(number));
      }
    } else {
      record.previous = PreviousByNumber(record);
    }
  } catch (const std::exception& error) {
    return MalformedPipelineRecord(error.what());
  }
  if (const absl::Status sound = CheckVersionNumbers(record); !sound.ok()) {
    return MalformedPipelineRecord(MessageOf(sound));
  }
  return record;
}

absl::Status AttachDefinitions(const PipelineDefinitions& definitions, PipelineRecords& pipelines) {
  for (const auto& [name, record] : PipelineRecords(pipelines)) {
    for (PipelineVersion& version : pipelines[name].versions) {
      const auto definition = definitions.find(version.definition_id);
      if (definition == definitions.end()) {
        return Error(absl::StatusCode::kDataLoss, "version {} of pipeline {} has no definition",
                     version.number, Quoted(name));
      }
      version.definition = definition->second;
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops
