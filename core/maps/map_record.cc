#include "core/maps/map_record.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/maps/pipeline_record.h"

namespace tensorops {
namespace {

using nlohmann::json;

// One member of MapOptions.
struct Option {
  std::string_view name;
  // Null if it is not set.
  json (*encode)(const MapOptions& options);
  // False for a value that this server does not know.
  bool (*decode)(const json& value, MapOptions& options);
  // These two are asked only if the option is set.
  int (*stored_version)(const MapOptions& options);
  absl::Status (*check)(const MapRecord& record);
  // The highest stored version of any of its values.
  int (*newest_version)();
};

constexpr Option kEncodingOption = {
    .name = "encoding",
    .encode =
        [](const MapOptions& options) {
          const EncodingFacts* const facts = FactsOf(options.encoding);
          return facts == nullptr ? json() : json(facts->name);
        },
    .decode =
        [](const json& value, MapOptions& options) {
          for (const EncodingFacts& facts : RowEncodings()) {
            if (value == json(facts.name)) options.encoding = facts.encoding;
          }
          return options.encoding != RowEncoding::kNone;
        },
    .stored_version =
        [](const MapOptions& options) { return FactsOf(options.encoding)->stored_version; },
    .check =
        [](const MapRecord& record) { return CheckEncoding(record.spec, record.options.encoding); },
    .newest_version =
        [] {
          int newest = 1;
          for (const EncodingFacts& facts : RowEncodings()) {
            newest = std::max(newest, facts.stored_version);
          }
          return newest;
        }};

constexpr Option kTimeToLiveOption = {
    .name = "time_to_live_us",
    .encode =
        [](const MapOptions& options) {
          return options.time_to_live ? json(absl::ToInt64Microseconds(*options.time_to_live))
                                      : json();
        },
    .decode =
        [](const json& value, MapOptions& options) {
          options.time_to_live = absl::Microseconds(JsonInteger<int64_t>(value));
          return true;
        },
    .stored_version = [](const MapOptions&) { return 2; },
    .check =
        [](const MapRecord& record) {
          const absl::Duration time = *record.options.time_to_live;
          if (time >= absl::Milliseconds(1) && time <= absl::Hours(24 * 365 * 100)) {
            return absl::OkStatus();
          }
          return InvalidArgument(
              "time_to_live is {}, but must lie between a millisecond and 100 years; leave it out "
              "for rows that never expire",
              absl::FormatDuration(time));
        },
    .newest_version = [] { return 2; }};

constexpr Option kReadOnlyOption = {
    .name = "read_only",
    .encode = [](const MapOptions& options) { return options.read_only ? json(true) : json(); },
    .decode =
        [](const json& value, MapOptions& options) {
          options.read_only = value == json(true);
          return options.read_only;
        },
    .stored_version = [](const MapOptions&) { return 3; },
    .check =
        [](const MapRecord& record) {
          if (!record.options.time_to_live) return absl::OkStatus();
          return InvalidArgument("a read_only map keeps its rows, so it takes no time_to_live");
        },
    .newest_version = [] { return 3; }};

constexpr std::array kOptions = {kEncodingOption, kTimeToLiveOption, kReadOnlyOption};

absl::Status CheckRecord(const MapRecord& record) {
  RETURN_IF_ERROR(CheckMapSpec(record.spec));
  RETURN_IF_ERROR(CheckDigest(record.digest));
  for (const Option& option : kOptions) {
    if (!option.encode(record.options).is_null()) RETURN_IF_ERROR(option.check(record));
  }
  return absl::OkStatus();
}

absl::Status DecodeOptions(const json& members, MapRecord& record) {
  for (const auto& member : members.get_ref<const json::object_t&>()) {
    const auto known = [&](const Option& option) {
      return option.name == member.first && option.decode(member.second, record.options);
    };
    if (std::any_of(kOptions.begin(), kOptions.end(), known)) continue;
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the map with id {} has the option {} set to {}, which this server does not know; "
                 "run a newer server",
                 record.id, Quoted(member.first),
                 member.second.is_primitive() ? Quoted(member.second.dump()) : "something");
  }
  return absl::OkStatus();
}

absl::Status MalformedMapRecord(std::string_view detail) {
  return Error(absl::StatusCode::kDataLoss, "the catalogue has a malformed entry: {}",
               Quoted(detail));
}

void AppendTensorSpec(std::string& line, const TensorSpec& spec) {
  line += fmt::format(" {} {}", static_cast<int>(spec.dtype), spec.shape.size());
  for (const int64_t size : spec.shape) line += fmt::format(" {}", size);
}

// Takes a number and the space after it. What is no number gives zero.
template <typename Integer>
Integer TakeNumber(std::string_view& text) {
  Integer number = 0;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  text.remove_prefix(std::min(text.size(), static_cast<size_t>(end - text.data()) + 1));
  return number;
}

TensorSpec TakeTensorSpec(std::string_view& text) {
  TensorSpec spec{DTypeFromNumber(TakeNumber<int>(text)).value_or(DType::kFloat)};
  spec.shape.resize(TakeNumber<uint8_t>(text));
  for (int64_t& size : spec.shape) size = TakeNumber<int64_t>(text);
  return spec;
}

}  // namespace

uint64_t NewId() {
  // Making one asks the processor what it has, which is slow in a virtual machine.
  thread_local std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

absl::StatusOr<MapRecord> MapRecord::New(std::optional<MapSpec> spec, const MapOptions& options) {
  // The time is to the microsecond, which is what stores keep.
  MapRecord record{NewId(), std::move(spec), absl::FromUnixMicros(absl::ToUnixMicros(absl::Now())),
                   options};
  if (options.time_to_live) {
    record.options.time_to_live = absl::Trunc(*options.time_to_live, absl::Microseconds(1));
  }
  RETURN_IF_ERROR(CheckRecord(record));
  return record;
}

MapInfo MapRecord::Info() const {
  return {.name = {}, .spec = spec, .map_id = id, .create_time = create_time, .options = options};
}

int MapRecord::stored_version() const {
  int version = digest.empty() ? 1 : kStoredVersionOfPipelines;
  for (const Option& option : kOptions) {
    if (option.encode(options).is_null()) continue;
    version = std::max(version, option.stored_version(options));
  }
  return version;
}

int NewestStoredVersion() {
  int newest = kStoredVersionOfPipelines;
  for (const Option& option : kOptions) newest = std::max(newest, option.newest_version());
  return newest;
}

json TensorSpecToJson(const TensorSpec& spec) {
  return {{"dtype", static_cast<int>(spec.dtype)},
          {"shape", std::vector<int64_t>(spec.shape.begin(), spec.shape.end())}};
}

TensorSpec TensorSpecFromJson(const json& spec) {
  TensorSpec decoded{DTypeFromNumber(JsonInteger<int>(spec.at("dtype"))).value()};
  for (const json& size : spec.at("shape")) decoded.shape.push_back(JsonInteger<int64_t>(size));
  return decoded;
}

void AddSpecToJson(const std::optional<MapSpec>& spec, json& object) {
  if (!spec) return;
  object["key"] = TensorSpecToJson(spec->key);
  object["value"] = TensorSpecToJson(spec->value);
}

std::optional<MapSpec> SpecFromJson(const json& object) {
  if (!object.contains("key")) return std::nullopt;
  return MapSpec{TensorSpecFromJson(object.at("key")), TensorSpecFromJson(object.at("value"))};
}

json RecordToJson(const MapRecord& record) {
  json object = {{"id", record.id}, {"created_us", absl::ToUnixMicros(record.create_time)}};
  AddSpecToJson(record.spec, object);
  for (const Option& option : kOptions) {
    if (json value = option.encode(record.options); !value.is_null()) {
      object["options"][std::string(option.name)] = std::move(value);
    }
  }
  if (!record.digest.empty()) {
    object["digest"] = record.digest;
    object["import_writes"] = record.import_writes;
  }
  return object;
}

absl::StatusOr<MapRecord> RecordFromJson(const json& object) {
  MapRecord record;
  try {
    record.id = JsonInteger<uint64_t>(object.at("id"));
    record.create_time = absl::FromUnixMicros(JsonInteger<int64_t>(object.at("created_us")));
    if (object.contains("options")) RETURN_IF_ERROR(DecodeOptions(object.at("options"), record));
    if (object.contains("digest")) {
      record.digest = object.at("digest").get<std::string>();
      record.import_writes = JsonInteger<int64_t>(object.at("import_writes"));
    }
    record.spec = SpecFromJson(object);
  } catch (const std::exception& error) {
    return MalformedMapRecord(error.what());
  }
  if (const absl::Status sound = CheckRecord(record); !sound.ok()) {
    return MalformedMapRecord(MessageOf(sound));
  }
  return record;
}

std::string RecordToText(const MapRecord& record) {
  if (record.stored_version() > 1) return RecordToJson(record).dump();
  std::string line = fmt::format("{} {}", record.id, absl::ToUnixMicros(record.create_time));
  if (record.spec) {
    AppendTensorSpec(line, record.spec->key);
    AppendTensorSpec(line, record.spec->value);
  }
  return line;
}

absl::StatusOr<MapRecord> RecordFromText(std::string_view text) {
  MapRecord record;
  if (text.starts_with('{')) {
    ASSIGN_OR_RETURN(record,
                     RecordFromJson(json::parse(text, nullptr, /*allow_exceptions=*/false)));
  } else {
    std::string_view rest = text;
    record.id = TakeNumber<uint64_t>(rest);
    record.create_time = absl::FromUnixMicros(TakeNumber<int64_t>(rest));
    if (!rest.empty()) record.spec = {TakeTensorSpec(rest), TakeTensorSpec(rest)};
  }
  if (RecordToText(record) != text || !CheckRecord(record).ok()) return MalformedMapRecord(text);
  return record;
}

}  // namespace tensorops
