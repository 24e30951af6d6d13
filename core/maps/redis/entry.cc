#include "core/maps/redis/entry.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/redis/columns.h"

namespace tensorops::redis {
namespace {

void AppendColumn(std::string& body, const Column& column) {
  AppendRaw<uint32_t>(body, static_cast<uint32_t>(column.size()));
  AppendRaw<uint32_t>(body, static_cast<uint32_t>(column.width()));
  if (column.width() != kVariableWidth) {
    body += column.cells().bytes();
    return;
  }
  for (size_t i = 0; i < column.size(); ++i) {
    AppendRaw<uint32_t>(body, static_cast<uint32_t>(column[i].size()));
    body += column[i];
  }
}

// Empty if `reader` runs out.
Column TakeColumn(ByteReader& reader) {
  const size_t count = reader.Read<uint32_t>();
  const size_t width = reader.Read<uint32_t>();
  if (width != kVariableWidth) {
    const std::string_view bytes = reader.Take(count * width);
    return {*Tensor::FromBytes(DType::kUint8, {std::ssize(bytes)}, bytes), width};
  }
  std::vector<std::string_view> cells;
  while (cells.size() < count && reader.ok()) cells.push_back(reader.Take(reader.Read<uint32_t>()));
  return {Tensor::Vector<std::string_view>(cells), width};
}

// One column of the entries of a batch, each of which has a single map.
Column Concatenated(std::span<const Entry> parts, const Column& (*column_of)(const MapWrites&)) {
  std::vector<std::string_view> cells;
  for (const Entry& part : parts) {
    const Column& column = column_of(part.maps.front());
    for (size_t i = 0; i < column.size(); ++i) cells.push_back(column[i]);
  }
  return ColumnOf(cells, column_of(parts.front().maps.front()).width());
}

Entry Joined(std::span<const Entry> parts) {
  MapWrites all{parts.front().maps.front().map_id};
  all.erases =
      Concatenated(parts, [](const MapWrites& map) -> const Column& { return map.erases; });
  all.inserts.keys =
      Concatenated(parts, [](const MapWrites& map) -> const Column& { return map.inserts.keys; });
  all.inserts.values =
      Concatenated(parts, [](const MapWrites& map) -> const Column& { return map.inserts.values; });
  return {parts.back().lsn, parts.front().after, Entry::Kind::kWrite, 0, {std::move(all)}};
}

}  // namespace

Lsn Lsn::From(std::string_view bytes) {
  if (bytes.size() != kBytes) return {};
  return {LoadUnaligned<uint64_t>(bytes.data()), LoadUnaligned<uint64_t>(&bytes[8])};
}

std::string Lsn::bytes() const {
  std::string bytes;
  AppendRaw(bytes, number);
  AppendRaw(bytes, token);
  return bytes;
}

ShardSet MapWrites::Shards() const {
  ShardSet shards;
  for (const Column* keys : {&erases, &inserts.keys}) {
    for (size_t i = 0; i < keys->size(); ++i) shards.set(ShardOf((*keys)[i]));
  }
  return shards.any() ? shards : ShardSet(1);
}

absl::StatusOr<Entry> Entry::From(const redisReply& element) {
  const auto malformed = [] {
    return absl::DataLossError("the log in Redis has a malformed entry");
  };
  if (element.elements != 2 || element.element[1]->elements != 4) return malformed();
  const auto fields = ElementsOf(*element.element[1]);
  ByteReader links(TextOf(*fields[1]));
  ByteReader body(TextOf(*fields[3]));
  Entry entry{.lsn = Lsn::From(links.Take(Lsn::kBytes)),
              .after = Lsn::From(links.Take(Lsn::kBytes)),
              .kind = body.Read<Kind>()};
  if (!body.rest().empty()) entry.position = body.Read<uint64_t>();
  while (body.ok() && !body.rest().empty()) {
    const MapWrites& map = entry.maps.emplace_back(
        MapWrites{body.Read<uint64_t>(), TakeColumn(body), {TakeColumn(body), TakeColumn(body)}});
    if (map.inserts.keys.size() != map.inserts.values.size()) return malformed();
  }
  if (entry.kind == Kind::kWrite && entry.maps.size() != 1) return malformed();
  if (!links.ok() || !body.ok() || entry.kind > Kind::kRestart || !entry.SetBefore(links.rest())) {
    return malformed();
  }
  return entry;
}

size_t Entry::bytes() const {
  size_t bytes = sizeof kind + sizeof position;
  for (const MapWrites& map : maps) {
    bytes += sizeof map.map_id;
    for (const Column* column : {&map.erases, &map.inserts.keys, &map.inserts.values}) {
      const size_t lengths = column->width() == kVariableWidth ? column->size() : 0;
      bytes += (2 + lengths) * sizeof(uint32_t) + column->bytes();
    }
  }
  return bytes;
}

std::string Entry::Body() const {
  std::string body;
  body.reserve(bytes());
  AppendRaw(body, kind);
  AppendRaw(body, position);
  for (const MapWrites& map : maps) {
    AppendRaw(body, map.map_id);
    for (const Column* column : {&map.erases, &map.inserts.keys, &map.inserts.values}) {
      AppendColumn(body, *column);
    }
  }
  return body;
}

bool Entry::SetBefore(std::string_view lsns) {
  ByteReader reader(lsns);
  for (MapWrites& map : maps) {
    for (const size_t shard : Members(map.Shards())) {
      map.before[shard] = Lsn::From(reader.Take(Lsn::kBytes));
    }
  }
  return reader.ok() && reader.rest().empty();
}

std::vector<Entry> JoinBatches(std::vector<Entry> entries) {
  std::vector<Entry> joined;
  for (auto first = entries.begin(); first != entries.end();) {
    const auto end =
        first->kind != Entry::Kind::kWrite
            ? first + 1
            : std::find_if_not(first + 1, entries.end(), std::mem_fn(&Entry::continues_batch));
    joined.push_back(end == first + 1 ? std::move(*first) : Joined({first, end}));
    first = end;
  }
  return joined;
}

}  // namespace tensorops::redis
