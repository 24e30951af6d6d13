// Tensors and maps as JSON. A tensor is nested lists. A map is an object from keys to values, or a
// list of records, such as {"key": K, "value": V}, which {"key_type": T, "value_type": T} may
// precede. JSON Lines has one such record, or one row of a tensor, on each line.

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "client/formats/files.h"
#include "client/io/lines.h"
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

std::string EntryName(size_t entry, int64_t line) {
  return line == 0 ? fmt::format("entry {}", entry) : fmt::format("line {}", line);
}

bool IsBlankOrComment(const Line& line) { return line.is_blank() || line.text.starts_with("//"); }

// The member named "key" or "id", else the only one that could be a key, else null.
const Literal* GuessKeyMember(Literal& record) {
  for (const std::string_view name : {"key", "id"}) {
    if (const Literal* const member = FindMember(record, name)) return member;
  }
  const auto only = [&](auto matches) -> const Literal* {
    const auto& members = record.items;
    if (std::count_if(members.begin(), members.end(), matches) != 1) return nullptr;
    return &*std::find_if(members.begin(), members.end(), matches);
  };
  const Literal* const scalar = only([](const Literal& each) { return each.kind != Kind::kList; });
  if (scalar != nullptr || record.items.size() != 2) return scalar;
  return only([](const Literal& each) { return each.kind == Kind::kString; });
}

// The members besides the key, if they are one, or numbers that make a vector.
std::vector<std::string> GuessValueMembers(Literal& record, const std::vector<std::string>& keys) {
  std::vector<std::string> names;
  bool are_numbers = true;
  for (const Literal& member : record.items) {
    if (std::count(keys.begin(), keys.end(), member.name) != 0) continue;
    if (member.name == "value") return {member.name};
    names.push_back(member.name);
    are_numbers &= member.kind == Kind::kWord;
  }
  return names.size() == 1 || are_numbers ? names : std::vector<std::string>();
}

// The keys, or the values, of the entries that have been read but not passed on.
class PendingSide {
 public:
  PendingSide(std::string_view name, const Selection& selection)
      : name_(name), members_(selection.columns), parser_(selection.type) {
    if (members_.empty()) members_.emplace_back(name);
  }

  const std::vector<std::string>& members() const { return members_; }
  void set_members(std::vector<std::string> members) { members_ = std::move(members); }
  std::string origin() const {
    if (members_.size() == 1) return "the member " + Quoted(members_[0]);
    return fmt::format("the members {} to {}", Quoted(members_.front()), Quoted(members_.back()));
  }

  absl::Status Declare(const Literal& type) {
    ASSIGN_OR_RETURN(const WrittenType written, ParseType(type.text));
    parser_ = CellParser(parser_.choice(), written.dtype);
    shape_ = written.spec().shape;
    return absl::OkStatus();
  }

  // `line` is zero if it is not known.
  void Add(Literal literal, int64_t line = 0) {
    lines_.push_back(line);
    if (!shape_) shape_ = ShapeOf(literal);
    rows_.push_back(std::move(literal));
  }

  // Several members make a vector.
  absl::Status AddFrom(Literal& record, int64_t line) {
    Literal list;
    for (const std::string& name : members_) {
      const Literal* const member = FindMember(record, name);
      if (member == nullptr) {
        return InvalidArgument("it has no member {}; --{}-columns says which to take", Quoted(name),
                               name_);
      }
      list.items.push_back(*member);
    }
    Add(members_.size() == 1 ? std::move(list.items[0]) : std::move(list), line);
    return absl::OkStatus();
  }

  bool has_shape() const { return shape_.has_value(); }
  size_t rows() const { return rows_.size(); }
  size_t row_size() const { return CountElements(*shape_).value_or(0); }

  // `first` is the number of the first pending entry, for messages.
  absl::StatusOr<Tensor> TakeBatch(size_t first) {
    const std::vector<Literal> rows = std::exchange(rows_, {});
    const std::vector<int64_t> lines = std::exchange(lines_, {});
    const auto location = [&](size_t row) {
      return fmt::format("{}'s {}", EntryName(first + row, lines[row]), name_);
    };
    std::vector<Cell> cells;
    for (size_t row = 0; row < rows.size(); ++row) {
      const absl::Status status = CollectCells(rows[row], *shape_, cells);
      if (!status.ok()) return WithContext(location(row), status);
    }
    Shape shape = BatchShape(rows.size(), {.shape = *shape_});
    RETURN_IF_ERROR(CountElements(shape).status());
    return parser_.Parse(cells, std::move(shape),
                         [&](size_t index) { return location(index / row_size()); });
  }

 private:
  std::string_view name_;
  std::vector<std::string> members_;
  CellParser parser_;
  std::optional<Shape> shape_;
  std::vector<Literal> rows_;
  std::vector<int64_t> lines_;
};

class JsonMapReader {
 public:
  JsonMapReader(const MapSelection& selection, MapSink& sink)
      : keys_("key", selection.keys),
        values_("value", selection.values),
        selection_(selection),
        sink_(sink),
        feeder_(selection, sink) {}

  absl::Status ReadLines(Input& input) {
    layout_ = "JSON Lines";
    for (LineReader reader(input);;) {
      ASSIGN_OR_RETURN(const std::vector<Line> lines, reader.Next());
      if (lines.empty()) return keys_.has_shape() ? Flush() : absl::OkStatus();
      for (const Line& line : lines) {
        if (IsBlankOrComment(line)) continue;
        ASSIGN_OR_RETURN(Literal record, ParseJsonLine(line));
        if (record.kind != Kind::kObject) {
          return InvalidArgument("line {} needs to be an object; rows alone go by --values",
                                 line.number);
        }
        RETURN_IF_ERROR(Add(Kind::kList, std::move(record), line.number));
      }
    }
  }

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
  // If a member cannot be guessed, "key" or "value" is used, and the error says that it is missing.
  void GuessMembers(Literal& record) {
    if (selection_.keys.columns.empty()) {
      const Literal* const key = GuessKeyMember(record);
      keys_.set_members({key != nullptr ? key->name : "key"});
    }
    if (selection_.values.columns.empty()) {
      const std::vector<std::string> names = GuessValueMembers(record, keys_.members());
      values_.set_members(names.empty() ? std::vector<std::string>{"value"} : names);
    }
  }

  absl::Status Add(Kind container, Literal item, int64_t line = 0) {
    is_one_object_ = container == Kind::kObject;
    if (is_one_object_) {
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
      if (count_ == 0 && item.kind == Kind::kObject) GuessMembers(item);
      absl::Status status = keys_.AddFrom(item, line);
      status.Update(values_.AddFrom(item, line));
      if (!status.ok()) return WithContext(EntryName(count_ + 1, line), status);
    }
    ++count_;
    constexpr size_t kBatchCells = kBatchBytes / sizeof(Cell);
    const bool is_full = keys_.rows() * (1 + values_.row_size()) >= kBatchCells;
    return is_full ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    const size_t first = count_ - keys_.rows() + 1;
    if (first == 1) {
      sink_.TakeSummary(is_one_object_ ? ReadSummary{layout_, "the members' names", "their values"}
                                       : ReadSummary{layout_, keys_.origin(), values_.origin()});
    }
    ASSIGN_OR_RETURN(const Tensor keys, keys_.TakeBatch(first));
    ASSIGN_OR_RETURN(const Tensor values, values_.TakeBatch(first));
    return feeder_.Feed(keys, values);
  }

  PendingSide keys_;
  PendingSide values_;
  const MapSelection& selection_;
  MapSink& sink_;
  BatchFeeder feeder_;
  std::string layout_ = "JSON";
  bool is_one_object_ = false;
  size_t count_ = 0;
  size_t parallel_lists_ = 0;
};

absl::StatusOr<std::string> JsonText(const Tensor& tensor) {
  std::string json;
  size_t next = 0;
  RETURN_IF_ERROR(AppendBlock(tensor, 0, next, json));
  return json;
}

class JsonLinesReader final : public TensorReader {
 public:
  JsonLinesReader(Input& input, const Selection& selection)
      : lines_(input),
        rows_(selection.type.is_key ? "key" : "value", selection),
        has_members_(!selection.columns.empty()) {}

  absl::StatusOr<std::optional<Tensor>> Next() override {
    while (rows_.rows() == 0) {
      ASSIGN_OR_RETURN(const std::vector<Line> lines, lines_.Next());
      if (lines.empty() && !rows_.has_shape()) return InvalidArgument("it is empty");
      if (lines.empty()) return std::optional<Tensor>();
      for (const Line& line : lines) {
        if (IsBlankOrComment(line)) continue;
        ASSIGN_OR_RETURN(Literal row, ParseJsonLine(line));
        if (has_members_ || row.kind == Kind::kObject) {
          RETURN_IF_ERROR(WithContext(EntryName(0, line.number), rows_.AddFrom(row, line.number)));
        } else {
          rows_.Add(std::move(row), line.number);
        }
      }
    }
    ASSIGN_OR_RETURN(Tensor batch, rows_.TakeBatch(0));
    return std::optional(std::move(batch));
  }

  std::string origin() const override { return has_members_ ? rows_.origin() : "the lines"; }

 private:
  LineReader lines_;
  PendingSide rows_;
  const bool has_members_;
};

// A vocabulary's [PAD] or [unused0] is not JSON.
bool OpensJson(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of("\xef\xbb\xbf \t\r\n"), text.size()));
  if (!text.starts_with('[')) return text.starts_with('{');
  const std::string_view word = text.substr(1, text.find_first_of("],/ \t\r\n") - 1);
  return word.empty() || !absl::ascii_isalpha(static_cast<unsigned char>(word[0])) ||
         IsNumber(word) || word == "true" || word == "false" || word == "null";
}

bool StartsAsJson(const Sample& sample) { return OpensJson(sample.bytes); }

bool StartsAsJsonLines(const Sample& sample) {
  return sample.lines.size() > 1 && OpensJson(sample.lines[0]) && OpensJson(sample.lines[1]) &&
         ParseJsonText(sample.lines[0]).ok();
}

StatusOrPtr<TensorReader> MakeJsonReader(Input& input, const ReadOptions&,
                                         const Selection& selection) {
  ASSIGN_OR_RETURN(const Literal literal, ParseJson(input));
  ASSIGN_OR_RETURN(Tensor whole, ToTensor(literal, selection.type));
  return {std::make_unique<OneBatchReader>(std::move(whole))};
}

StatusOrPtr<TensorWriter> MakeJsonWriter(Output& output, const TensorSpec& spec) {
  return {std::make_unique<JsonWriter>(output, spec.shape.size())};
}

// One small object could be a whole map, or one record of JSON Lines.
absl::Status ReadJsonMap(Input& input, const ReadOptions& options, const MapSelection& selection,
                         MapSink& sink) {
  constexpr size_t kMostMembers = 16;
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(kBatchBytes));
  const bool may_be_record = options.format == nullptr && start.size() < kBatchBytes;
  Literal object = may_be_record ? ParseJsonText(start).value_or(Literal()) : Literal();
  const auto has = [&](const Selection& side, std::string_view usual) {
    return FindMember(object, side.columns.empty() ? usual : side.columns[0]) != nullptr;
  };
  const bool has_key = has(selection.keys, "key") || has(selection.keys, "id");
  if (object.kind == Kind::kObject && object.items.size() <= kMostMembers && has_key &&
      (has(selection.values, "value") || !selection.keys.columns.empty())) {
    return InvalidArgument(
        "its one object could be one record, or have a key in each member; give --input-format "
        "jsonl for the first, or json for the second");
  }
  return JsonMapReader(selection, sink).Read(input);
}

StatusOrPtr<MapWriter> MakeJsonMapWriter(Output& output, const MapInfo& info) {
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

StatusOrPtr<TensorReader> MakeJsonLinesReader(Input& input, const ReadOptions&,
                                              const Selection& selection) {
  return {std::make_unique<JsonLinesReader>(input, selection)};
}

absl::Status ReadJsonLinesMap(Input& input, const ReadOptions&, const MapSelection& selection,
                              MapSink& sink) {
  return JsonMapReader(selection, sink).ReadLines(input);
}

}  // namespace

const Format kJsonLines = {.name = "jsonl",
                           .has_columns = true,
                           .recognises = StartsAsJsonLines,
                           .read_tensor = MakeJsonLinesReader,
                           .read_map = ReadJsonLinesMap};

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
