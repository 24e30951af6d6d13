#include "client/cli/reports.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "client/cli/outputs.h"
#include "client/formats/display.h"
#include "client/io/literal.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

struct Field {
  std::string name;
  std::string text;
  std::string json;
};
using Record = std::vector<Field>;

Field Text(std::string name, std::string_view text) {
  return {std::move(name), Printable(text), QuoteJson(text).value_or("null")};
}

Field Number(std::string name, int64_t number) {
  return {std::move(name), std::to_string(number), std::to_string(number)};
}

Field Type(std::string name, const std::optional<MapSpec>& spec, TensorSpec MapSpec::*side) {
  return spec ? Text(std::move(name), NameOf(*spec.*side)) : Field{std::move(name), "any", "null"};
}

// In JSON, the time is a number of seconds.
Field TimeToLive(const std::optional<absl::Duration>& time) {
  if (!time) return {"time_to_live", "none", "null"};
  return {"time_to_live", absl::FormatDuration(*time),
          fmt::format("{}", absl::ToDoubleSeconds(*time))};
}

Record Describe(const MapInfo& map) {
  return {
      Text("name", map.name), Type("key_type", map.spec, &MapSpec::key),
      Type("value_type", map.spec, &MapSpec::value), Number("size", map.size),
      Number("bytes", map.bytes),
      // The id and the position are strings, because most readers of JSON would round them.
      Text("id", std::to_string(map.map_id)),
      Text("created", absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", map.create_time, absl::UTCTimeZone())),
      Text("encoding", NameOf(map.options.encoding)), TimeToLive(map.options.time_to_live),
      Text("position", std::to_string(map.position))};
}

// The table of `map list` leaves out the digest, where it would double the width.
Field Digest(const MapInfo& map) {
  return map.digest.empty() ? Field{"digest", "none", "null"} : Text("digest", map.digest);
}

Field Columns(const TableSchema& schema) {
  std::vector<std::string> texts;
  std::vector<std::string> members;
  for (const TableColumn& column : schema.columns) {
    texts.push_back(fmt::format("{}: {}", Printable(column.name), NameOf(column.spec)));
    members.push_back(fmt::format("{}: \"{}\"", Text("", column.name).json, NameOf(column.spec)));
  }
  return {"columns", fmt::format("{}", fmt::join(texts, ", ")),
          fmt::format("{{{}}}", fmt::join(members, ", "))};
}

Record Describe(const TableInfo& table) {
  return {Text("name", table.name),
          Number("size", table.size),
          Text("position", std::to_string(table.position)),
          Text("key", table.schema.key),
          Text("key_type", NameOf(table.schema.key_dtype)),
          Columns(table.schema)};
}

// A map that the version follows has its name in place of an id.
Record DescribeVersion(int64_t version, int64_t active_version, const ByName<uint64_t>& ids,
                       ByName<std::string> maps) {
  for (const auto& [name, id] : ids) maps[name] = std::to_string(id);
  std::vector<std::string> texts;
  std::vector<std::string> members;
  for (const auto& [name, map] : maps) {
    texts.push_back(fmt::format("{}: {}", Printable(name), Printable(map)));
    members.push_back(fmt::format("{}: {}", Text("", name).json, Text("", map).json));
  }
  const bool active = version == active_version;
  return {Number("version", version),
          {"active", active ? "yes" : "no", active ? "true" : "false"},
          {"maps", texts.empty() ? "none" : fmt::format("{}", fmt::join(texts, ", ")),
           fmt::format("{{{}}}", fmt::join(members, ", "))}};
}

Record Describe(std::string_view name, const ByName<TensorSpec>& inputs,
                const std::vector<std::string>& outputs) {
  std::vector<std::string> inputs_json;
  for (const auto& [input, spec] : inputs) {
    inputs_json.push_back(fmt::format("{}: \"{}\"", Text("", input).json, NameOf(spec)));
  }
  std::vector<std::string> outputs_json;
  outputs_json.reserve(outputs.size());
  for (const std::string& output : outputs) outputs_json.push_back(Text("", output).json);
  return {Text("name", name),
          {"inputs", Printable(InputsText(inputs)),
           fmt::format("{{{}}}", fmt::join(inputs_json, ", "))},
          {"outputs", Printable(fmt::format("{}", fmt::join(outputs, ", "))),
           fmt::format("[{}]", fmt::join(outputs_json, ", "))}};
}

std::string ObjectJson(const Record& record) {
  std::vector<std::string> members;
  for (const Field& field : record) {
    members.push_back(fmt::format("\"{}\": {}", field.name, field.json));
  }
  return fmt::format("{{{}}}", fmt::join(members, ", "));
}

absl::Status PrintAs(const Parameter& format, Grid table, const std::string& json) {
  if (format.text == "json") return Print(json + "\n");
  if (format.text == "table" || !format.given) return Print(table.Take());
  return InvalidArgument("--format is {}, but needs to be table or json", Quoted(format.text));
}

absl::Status PrintRecord(const Parameter& format, const Record& record) {
  Grid table(Grid::Align::kLeft);
  for (const Field& field : record) table.Add({field.name, field.text});
  return PrintAs(format, std::move(table), ObjectJson(record));
}

// `blank` gives the headings, which an empty list also has.
absl::Status PrintRecords(const Parameter& format, const Record& blank,
                          const std::vector<Record>& records) {
  Grid table(Grid::Align::kLeft);
  std::vector<std::string> headings;
  for (const Field& field : blank) headings.push_back(absl::AsciiStrToUpper(field.name));
  table.Add(std::move(headings));
  std::vector<std::string> objects;
  for (const Record& record : records) {
    std::vector<std::string> cells;
    for (const Field& field : record) cells.push_back(field.text);
    table.Add(std::move(cells));
    objects.push_back(ObjectJson(record));
  }
  return PrintAs(format, std::move(table), fmt::format("[{}]", fmt::join(objects, ",\n ")));
}

}  // namespace

absl::Status ReportOptions::Print(const MapInfo& map) const {
  Record record = Describe(map);
  record.push_back(Digest(map));
  return PrintRecord(format, record);
}

absl::Status ReportOptions::Print(const std::vector<MapInfo>& maps) const {
  std::vector<Record> records;
  records.reserve(maps.size());
  for (const MapInfo& map : maps) {
    records.push_back(Describe(map));
    if (format.text == "json") records.back().push_back(Digest(map));
  }
  return PrintRecords(format, Describe(MapInfo()), records);
}

absl::Status ReportOptions::Print(const std::vector<TableInfo>& tables) const {
  std::vector<Record> records;
  records.reserve(tables.size());
  for (const TableInfo& table : tables) records.push_back(Describe(table));
  return PrintRecords(format, Describe(TableInfo()), records);
}

absl::Status ReportOptions::Print(const std::vector<PipelineInfo>& pipelines) const {
  std::vector<Record> records;
  records.reserve(pipelines.size());
  for (const auto& [name, pipeline] : pipelines) {
    records.push_back(Describe(name, pipeline.inputs(), pipeline.output_names()));
  }
  return PrintRecords(format, Describe("", {}, {}), records);
}

absl::Status ReportOptions::PrintVersions(const std::vector<VersionedPipeline>& versions) const {
  std::vector<Record> records;
  records.reserve(versions.size());
  for (const VersionedPipeline& info : versions) {
    records.push_back(DescribeVersion(info.version, info.active_version, info.maps, info.followed));
  }
  return PrintRecords(format, DescribeVersion(0, 0, {}, {}), records);
}

absl::Status ReportOptions::Print(const ServerInfo& server) const {
  return PrintRecord(
      format, {Text("version", server.version), Text("device", server.device),
               Text("simd_target", server.simd_target), Number("threads", server.threads),
               Text("store", server.store), Number("max_message_bytes", server.max_message_bytes),
               Number("max_map_bytes", server.max_map_bytes), Number("max_maps", server.max_maps)});
}

std::string Synopsis(const MapInfo& map) {
  const RowEncoding encoding = map.options.encoding;
  return fmt::format(
      "{}: {}, {}{}\n", Printable(map.name),
      Counted(static_cast<size_t>(map.size), "entry", "entries"),
      map.spec ? NameOf(map.spec->key) + " -> " + NameOf(map.spec->value) : "untyped",
      encoding == RowEncoding::kNone ? "" : fmt::format(", kept as {}", NameOf(encoding)));
}

std::string Synopsis(const TableInfo& table) {
  return fmt::format("{}: {} by {}: {}, with {}\n", Printable(table.name),
                     Counted(static_cast<size_t>(table.size), "row", "rows"),
                     Printable(table.schema.key), NameOf(table.schema.key_dtype),
                     Columns(table.schema).text);
}

std::string ProfileTable(const std::vector<ProfileEntry>& profile) {
  constexpr double kLongestBar = 40;
  size_t width = 4;
  double longest = 0;
  for (const ProfileEntry& entry : profile) {
    width = std::max(width, Printable(entry.name).size());
    longest = std::max(longest, entry.seconds);
  }
  std::string table = fmt::format("{:{}}  {:>9}\n", "PART", width, "MS");
  for (const ProfileEntry& entry : profile) {
    const double share = entry.seconds > 0 ? entry.seconds / longest : 0;
    const std::string bar(static_cast<size_t>(std::lround(kLongestBar * share)), '#');
    table += fmt::format("{:{}}  {:9.3f}{}{}\n", Printable(entry.name), width, entry.seconds * 1e3,
                         bar.empty() ? "" : "  ", bar);
  }
  return table;
}

std::string InputsText(const ByName<TensorSpec>& inputs) {
  std::vector<std::string> texts;
  for (const auto& [name, spec] : inputs) texts.push_back(name + ": " + NameOf(spec));
  return texts.empty() ? "nothing" : fmt::format("{}", fmt::join(texts, ", "));
}

}  // namespace tensorops::cli
