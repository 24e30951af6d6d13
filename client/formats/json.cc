// Tensors and maps as JSON. A tensor is nested lists. A map is an object from keys to values, or a
// list of records, {"key": K, "value": V}, which {"key_type": T, "value_type": T} may precede.

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "client/formats/files.h"
#include "client/io/literal.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

using Kind = Literal::Kind;

absl::StatusOr<std::string> ElementJson(const Tensor& tensor, size_t index) {
  std::string text = ElementText(tensor, index);
  if (tensor.dtype() == DType::kString || text.ends_with('j')) return QuoteJson(text);
  if (text.ends_with("nan")) return "\"NaN\"";
  if (text.ends_with("inf")) return text[0] == '-' ? "\"-Infinity\"" : "\"Infinity\"";
  return text;
}

// Appends the block that spans the axes from `axis` on and starts at element `next`.
absl::Status AppendBlock(const Tensor& tensor, size_t axis, size_t& next, std::string& json) {
  if (axis == tensor.rank()) {
    ASSIGN_OR_RETURN(const std::string element, ElementJson(tensor, next++));
    json += element;
    return absl::OkStatus();
  }
  json += '[';
  for (int64_t i = 0; i < tensor.shape()[axis]; ++i) {
    if (i != 0) json += ", ";
    RETURN_IF_ERROR(AppendBlock(tensor, axis + 1, next, json));
  }
  json += ']';
  return absl::OkStatus();
}

class JsonWriter final : public TensorWriter {
 public:
  JsonWriter(Output& output, size_t rank) : output_(output), rank_(rank) {}

  absl::Status Write(const Tensor& rows) override {
    std::string json;
    size_t next = 0;
    for (size_t row = 0; row < CountRows(rows); ++row) {
      if (rank_ > 0) json += !std::exchange(started_, true) ? "[" : rank_ == 1 ? ", " : ",\n ";
      RETURN_IF_ERROR(AppendBlock(rows, std::min<size_t>(rank_, 1), next, json));
    }
    return output_.Write(json);
  }

  absl::Status Finish() override {
    return output_.Write(rank_ == 0 ? "\n" : started_ ? "]\n" : "[]\n");
  }

 private:
  Output& output_;
  const size_t rank_;
  bool started_ = false;
};

class JsonMapWriter final : public MapWriter {
 public:
  explicit JsonMapWriter(Output& output) : output_(output) {}

  absl::Status Write(const MapEntries& entries) override {
    std::string json;
    size_t next_key = 0;
    size_t next_value = 0;
    for (size_t row = 0; row < CountRows(entries.keys); ++row) {
      json += ",\n {\"key\": ";
      RETURN_IF_ERROR(AppendBlock(entries.keys, 1, next_key, json));
      json += ", \"value\": ";
      RETURN_IF_ERROR(AppendBlock(entries.values, 1, next_value, json));
      json += '}';
    }
    return output_.Write(json);
  }

  absl::Status Finish() override { return output_.Write("]\n"); }

 private:
  Output& output_;
};

Literal* FindMember(Literal& object, std::string_view name) {
  const auto found = std::find_if(object.items.begin(), object.items.end(),
                                  [&](const Literal& member) { return member.name == name; });
  return found == object.items.end() ? nullptr : &*found;
}

// The keys, or the values, of the entries that have been read but not passed on.
class PendingSide {
 public:
  PendingSide(std::string_view name, const Selection& selection)
      : name_(name), members_(selection.columns), parser_(selection.type) {
    if (members_.empty()) members_.emplace_back(name);
  }

  absl::Status Declare(const Literal& type) {
    ASSIGN_OR_RETURN(const WrittenType written, ParseType(type.text));
    parser_ = CellParser(parser_.choice(), written.dtype);
    shape_ = written.spec().shape;
    return absl::OkStatus();
  }

  void Add(Literal literal) {
    if (!shape_) shape_ = ShapeOf(literal);
    rows_.push_back(std::move(literal));
  }

  // Several members make a vector.
  absl::Status AddFrom(Literal& record) {
    Literal list;
    for (const std::string& name : members_) {
      const Literal* const member = FindMember(record, name);
      if (member == nullptr) {
        return InvalidArgument("it has no member {}; --{}-columns says which to take", Quoted(name),
                               name_);
      }
      list.items.push_back(*member);
    }
    Add(members_.size() == 1 ? std::move(list.items[0]) : std::move(list));
    return absl::OkStatus();
  }

  bool has_shape() const { return shape_.has_value(); }
  size_t rows() const { return rows_.size(); }
  size_t row_size() const { return CountElements(*shape_).value_or(0); }

  // `first` is the number of the first pending entry, for messages.
  absl::StatusOr<Tensor> TakeBatch(size_t first) {
    const std::vector<Literal> rows = std::exchange(rows_, {});
    const auto place = [&](size_t row) { return fmt::format("entry {}'s {}", first + row, name_); };
    std::vector<Cell> cells;
    for (size_t row = 0; row < rows.size(); ++row) {
      const absl::Status status = CollectCells(rows[row], *shape_, cells);
      if (!status.ok()) return WithContext(place(row), status);
    }
    Shape shape = BatchShape(rows.size(), {.shape = *shape_});
    RETURN_IF_ERROR(CountElements(shape).status());
    return parser_.Parse(cells, std::move(shape),
                         [&](size_t index) { return place(index / row_size()); });
  }

 private:
  std::string_view name_;
  std::vector<std::string> members_;
  CellParser parser_;
  std::optional<Shape> shape_;
  std::vector<Literal> rows_;
};

class JsonMapReader {
 public:
  JsonMapReader(const MapSelection& selection, MapSink& sink)
      : keys_("key", selection.keys),
        values_("value", selection.values),
        feeder_(selection, sink) {}

  absl::Status Read(Input& input) {
    RETURN_IF_ERROR(ForEachJsonItem(
        input, [this](Kind container, Literal item) { return Add(container, std::move(item)); }));
    if (count_ == 2 && parallel_lists_ == 2) {
      return InvalidArgument(
          "it has the lists \"keys\" and \"values\"; give them as two files, with --keys and "
          "--values");
    }
    return keys_.has_shape() ? Flush() : absl::OkStatus();
  }

 private:
  absl::Status Add(Kind container, Literal item) {
    if (container == Kind::kObject) {
      if (item.name == "keys" || item.name == "values") ++parallel_lists_;
      // JSON quotes every name, so here the quotes do not make 7 a string.
      keys_.Add({Kind::kWord, item.name});
      values_.Add(std::move(item));
    } else if (const Literal* key_type = FindMember(item, "key_type"),
               *value_type = FindMember(item, "value_type");
               !keys_.has_shape() && key_type != nullptr && value_type != nullptr &&
               item.items.size() == 2) {
      RETURN_IF_ERROR(keys_.Declare(*key_type));
      return values_.Declare(*value_type);
    } else {
      absl::Status status = keys_.AddFrom(item);
      status.Update(values_.AddFrom(item));
      if (!status.ok()) return WithContext(fmt::format("entry {}", count_ + 1), status);
    }
    ++count_;
    constexpr size_t kBatchCells = kBatchBytes / sizeof(Cell);
    const bool is_full = keys_.rows() * (1 + values_.row_size()) >= kBatchCells;
    return is_full ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    const size_t first = count_ - keys_.rows() + 1;
    ASSIGN_OR_RETURN(const Tensor keys, keys_.TakeBatch(first));
    ASSIGN_OR_RETURN(const Tensor values, values_.TakeBatch(first));
    return feeder_.Feed(keys, values);
  }

  PendingSide keys_;
  PendingSide values_;
  BatchFeeder feeder_;
  size_t count_ = 0;
  size_t parallel_lists_ = 0;
};

absl::StatusOr<std::string> JsonText(const Tensor& tensor) {
  std::string json;
  size_t next = 0;
  RETURN_IF_ERROR(AppendBlock(tensor, 0, next, json));
  return json;
}

bool StartsAsJson(std::string_view start) {
  const size_t first = start.find_first_not_of("\xef\xbb\xbf \t\r\n");
  return first != start.npos && (start[first] == '[' || start[first] == '{');
}

Made<TensorReader> MakeJsonReader(Input& input, const ReadOptions&, const Selection& selection) {
  ASSIGN_OR_RETURN(const Literal literal, ParseJson(input));
  ASSIGN_OR_RETURN(Tensor whole, ToTensor(literal, selection.type));
  return {std::make_unique<OneBatchReader>(std::move(whole))};
}

Made<TensorWriter> MakeJsonWriter(Output& output, const TensorSpec& spec) {
  return {std::make_unique<JsonWriter>(output, spec.shape.size())};
}

absl::Status ReadJsonMap(Input& input, const ReadOptions&, const MapSelection& selection,
                         MapSink& sink) {
  return JsonMapReader(selection, sink).Read(input);
}

Made<MapWriter> MakeJsonMapWriter(Output& output, const MapInfo& info) {
  RETURN_IF_ERROR(output.Write(fmt::format(R"([{{"key_type": "{}", "value_type": "{}"}})",
                                           NameOf(info.spec->key), NameOf(info.spec->value))));
  return {std::make_unique<JsonMapWriter>(output)};
}

absl::Status WriteJsonList(Output& output, const std::vector<Tensor>& tensors) {
  std::vector<std::string> lists;
  for (const Tensor& tensor : tensors) {
    ASSIGN_OR_RETURN(lists.emplace_back(), JsonText(tensor));
  }
  return output.Write(fmt::format("[{}]\n", fmt::join(lists, ", ")));
}

absl::Status WriteJsonObject(Output& output, const NamedTensors& tensors) {
  std::vector<std::string> members;
  for (const auto& [name, tensor] : tensors) {
    ASSIGN_OR_RETURN(const std::string key, QuoteJson(name));
    ASSIGN_OR_RETURN(const std::string value, JsonText(tensor));
    members.push_back(fmt::format("{}: {}", key, value));
  }
  return output.Write(fmt::format("{{{}}}\n", fmt::join(members, ",\n ")));
}

}  // namespace

const Format kJson = {.name = "json",
                      .recognises = StartsAsJson,
                      .read_tensor = MakeJsonReader,
                      .write_tensor = MakeJsonWriter,
                      .read_map = ReadJsonMap,
                      .write_map = MakeJsonMapWriter,
                      .read_list = ParseJson,
                      .write_list = WriteJsonList,
                      .write_named = WriteJsonObject};

}  // namespace tensorops::cli
