#include "server/services/check_rows.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/maps/map_ops.h"
#include "core/maps/map_rules.h"
#include "wire/entry_messages.h"
#include "wire/map_messages.h"

namespace tensorops::server {
namespace {

// A node of a tree, beside the bytes of its key and its value.
constexpr size_t kCheckRowBytes = 160;

}  // namespace

absl::StatusOr<std::shared_ptr<CheckRows>> CheckRows::Decode(Call& call,
                                                             const v1::CheckRows& message,
                                                             const MapBinding& followed) {
  ASSIGN_OR_RETURN(const MapSpec spec, wire::DecodeMapSpec(message.spec()));
  if (spec != followed.spec) {
    return Error(Reason::kSpecChange, "{} is {}, but map {}, which it is to follow, is {}",
                 Quoted(followed.alias), SpecText(spec), Quoted(followed.name),
                 SpecText(followed.spec));
  }
  v1::MapOptions encoding;
  encoding.set_encoding(message.encoding());
  ASSIGN_OR_RETURN(const MapOptions options, wire::DecodeMapOptions(encoding));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(spec, options));
  auto map = std::make_shared<CheckRows>(std::move(record));
  Budget& budget = call.context().budget();
  for (const v1::MapEntries& part : message.entries()) {
    ASSIGN_OR_RETURN(const TransferredEntries entries, wire::DecodeEntries(part, call.decoder()));
    ASSIGN_OR_RETURN(const Rows rows, EncodeTransferred(map->codec(), entries, budget));
    RETURN_IF_ERROR(budget.Charge(
        "check_rows", rows.keys.size() * kCheckRowBytes + rows.keys.bytes() + rows.values.bytes()));
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      map->rows_[std::string(rows.keys[i])] = Blob(rows.values[i]);
    }
  }
  return map;
}

absl::Status CheckRows::Lookup(OpContext& context, const Column& keys,
                               const LookupOutput& output) const {
  Lock lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!keys_read_.contains(keys[i])) {
      RETURN_IF_ERROR(context.budget().Charge("keys", kCheckRowBytes + keys[i].size()));
      keys_read_.emplace(keys[i]);
    }
    const auto row = rows_.find(keys[i]);
    output.found[i] = row != rows_.end();
    if (!output.found[i]) continue;
    const std::string_view value = row->second.view();
    if (output.variable_values != nullptr) output.variable_values[i] = row->second;
    if (output.fixed_values != nullptr) {
      std::ranges::copy(value, output.fixed_values + i * value.size());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> CheckRows::KeysRead(Budget& budget) const {
  Lock lock(mutex_);
  const RowCodec row_codec = codec();
  const size_t width = row_codec.keys().width();
  Tensor cells;
  if (width == kVariableWidth) {
    cells = Tensor::Vector<std::string_view>(
        std::vector<std::string_view>(keys_read_.begin(), keys_read_.end()));
  } else {
    std::vector<uint8_t> bytes;
    for (const std::string& key : keys_read_) bytes.insert(bytes.end(), key.begin(), key.end());
    cells = Tensor::Vector<uint8_t>(bytes);
  }
  return row_codec.keys().DecodeBatch("keys", Column(cells, width), {std::ssize(keys_read_)},
                                      budget);
}

}  // namespace tensorops::server
