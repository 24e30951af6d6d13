// safetensors: the length of a JSON header in eight bytes, the header, and then packed elements.
// The header gives each tensor's dtype, its shape, and the range of its bytes.

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "client/formats/arrays.h"
#include "client/formats/files.h"
#include "client/formats/safetensors_shards.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

constexpr std::array<std::pair<DType, std::string_view>, 14> kSafetensorsTypes = {{
    {DType::kHalf, "F16"},
    {DType::kBfloat16, "BF16"},
    {DType::kFloat, "F32"},
    {DType::kDouble, "F64"},
    {DType::kInt8, "I8"},
    {DType::kInt16, "I16"},
    {DType::kInt32, "I32"},
    {DType::kInt64, "I64"},
    {DType::kUint8, "U8"},
    {DType::kUint16, "U16"},
    {DType::kUint32, "U32"},
    {DType::kUint64, "U64"},
    {DType::kBool, "BOOL"},
    {DType::kComplex64, "C64"},
}};

constexpr size_t kLengthBytes = sizeof(uint64_t);

struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = 0;

  friend auto operator<=>(const ByteRange&, const ByteRange&) = default;
};

const Literal& FieldOf(const Literal& entry, std::string_view name) {
  static const Literal kAbsent = {.kind = Literal::Kind::kNull};
  const auto found = std::find_if(entry.items.begin(), entry.items.end(),
                                  [&](const Literal& field) { return field.name == name; });
  return found == entry.items.end() ? kAbsent : *found;
}

std::optional<Shape> SizesOf(const Literal& list) {
  if (list.kind != Literal::Kind::kList) return std::nullopt;
  Shape sizes;
  for (const Literal& item : list.items) {
    if (!absl::SimpleAtoi(item.text, &sizes.emplace_back()) || sizes.back() < 0)
      return std::nullopt;
  }
  return sizes;
}

absl::StatusOr<size_t> CountBytes(const TensorSpec& spec) {
  return CountElements(Concatenate(spec.shape, {static_cast<int64_t>(ElementBytes(spec.dtype))}));
}

class SafetensorsArchive final : public Archive {
 public:
  explicit SafetensorsArchive(Input& input) : input_(input) {}

  absl::Status ReadHeader() {
    // Far more than the largest models need, and little enough to parse at once.
    constexpr uint64_t kLongestHeader = 16 * kMiB;
    ASSIGN_OR_RETURN(const std::string_view prefix, input_.ReadExactly(kLengthBytes));
    const auto length = LoadUnaligned<uint64_t>(prefix.data());
    if (length > kLongestHeader) {
      return InvalidArgument("its safetensors header claims {} bytes, but may have {}", length,
                             kLongestHeader);
    }
    ASSIGN_OR_RETURN(const std::string_view text, input_.ReadExactly(length));
    const absl::StatusOr<Literal> header = ParseJsonText(text);
    if (!header.ok()) return WithContext("its safetensors header", header.status());
    if (header->kind != Literal::Kind::kObject)
      return InvalidArgument("its safetensors header is no object");
    for (const Literal& entry : header->items) {
      if (entry.name == "__metadata__") continue;
      RETURN_IF_ERROR(WithContext("the array " + Quoted(entry.name), Add(entry)));
    }
    return CheckRanges();
  }

  const std::vector<Member>& members() const override { return members_; }

  StatusOrPtr<TensorReader> Open(size_t member) override {
    ASSIGN_OR_RETURN(const TensorSpec spec, members_[member].spec);
    const size_t item_bytes = ElementBytes(spec.dtype);
    ArrayLayout layout = {spec.dtype, item_bytes, item_bytes, false, false, spec.shape};
    if (!input_.can_seek() && members_.size() == 1)
      return MakeArrayReader(input_, std::move(layout));
    RETURN_IF_ERROR(CheckSeekable(input_, "a file of several tensors"));
    const auto [begin, end] = ranges_[member];
    return MakeArrayReader(
        std::make_shared<Input>(input_.Slice(input_.position() + begin, end - begin)),
        std::move(layout));
  }

 private:
  absl::Status Add(const Literal& entry) {
    const std::optional<Shape> shape = SizesOf(FieldOf(entry, "shape"));
    const std::optional<Shape> offsets = SizesOf(FieldOf(entry, "data_offsets"));
    if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
      return InvalidArgument("it needs a shape, and two data_offsets in order");
    }
    const ByteRange range = {static_cast<uint64_t>(offsets->front()),
                             static_cast<uint64_t>(offsets->back())};
    ranges_.push_back(range);
    const std::string& code = FieldOf(entry, "dtype").text;
    const auto* const type = std::find_if(kSafetensorsTypes.begin(), kSafetensorsTypes.end(),
                                          [&](const auto& each) { return each.second == code; });
    if (type == kSafetensorsTypes.end()) {
      members_.push_back(
          {entry.name,
           InvalidArgument(
               "it has the dtype {}, which a map cannot hold; save it as bfloat16 or float32",
               Quoted(code))});
      return absl::OkStatus();
    }
    const TensorSpec spec = {type->first, *shape};
    ASSIGN_OR_RETURN(const size_t bytes, CountBytes(spec));
    if (bytes != range.end - range.begin) {
      return InvalidArgument("{} needs {} bytes, but its data_offsets span {}", NameOf(spec), bytes,
                             range.end - range.begin);
    }
    members_.push_back({entry.name, spec});
    return absl::OkStatus();
  }

  // The format allows no gap, overlap or surplus.
  absl::Status CheckRanges() const {
    std::vector<ByteRange> ranges = ranges_;
    std::sort(ranges.begin(), ranges.end());
    uint64_t end = 0;
    for (const ByteRange& range : ranges) {
      if (std::exchange(end, range.end) != range.begin) {
        return InvalidArgument("its tensors overlap or leave a gap, at the offset {}", range.begin);
      }
    }
    RETURN_IF_ERROR(input_.Expect(end));
    if (input_.size() > input_.position() + end)
      return InvalidArgument("it has more bytes than its tensors need");
    return absl::OkStatus();
  }

  Input& input_;
  std::vector<Member> members_;
  std::vector<ByteRange> ranges_;
};

StatusOrPtr<Archive> OpenSafetensorsFile(Input& input) {
  auto archive = std::make_unique<SafetensorsArchive>(input);
  RETURN_IF_ERROR(archive->ReadHeader());
  return {std::move(archive)};
}

StatusOrPtr<Archive> OpenSafetensors(Input& input) {
  return IsShardedModel(input.name()) ? OpenShardedModel(input.name(), OpenSafetensorsFile)
                                      : OpenSafetensorsFile(input);
}

// Gives where in the file each tensor starts.
absl::StatusOr<std::vector<uint64_t>> WriteSafetensorsHeader(
    Output& output, const std::vector<std::pair<std::string_view, TensorSpec>>& tensors) {
  std::vector<std::string> entries;
  std::vector<uint64_t> starts;
  uint64_t end = 0;
  for (const auto& [name, spec] : tensors) {
    const auto* const type =
        std::find_if(kSafetensorsTypes.begin(), kSafetensorsTypes.end(),
                     [dtype = spec.dtype](const auto& each) { return each.first == dtype; });
    if (type == kSafetensorsTypes.end()) {
      return InvalidArgument(
          "{} cannot be written as .safetensors; use csv, json or pb, or give a map's --keys a "
          "file of their own",
          NameOf(spec.dtype));
    }
    ASSIGN_OR_RETURN(const size_t bytes, CountBytes(spec));
    starts.push_back(std::exchange(end, end + bytes));
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  name, type->second, fmt::join(spec.shape, ","), starts.back(),
                                  end));
  }
  std::string json = fmt::format("{{{}}}", fmt::join(entries, ","));
  json.resize(RoundUp(json.size(), kLengthBytes), ' ');
  std::string header;
  AppendRaw(header, uint64_t{json.size()});
  header += json;
  for (uint64_t& start : starts) start += header.size();
  RETURN_IF_ERROR(output.Write(header));
  return starts;
}

StatusOrPtr<TensorWriter> MakeSafetensorsWriter(Output& output, const TensorSpec& spec) {
  RETURN_IF_ERROR(WriteSafetensorsHeader(output, {{"values", spec}}).status());
  return MakeArrayWriter(output);
}

class SafetensorsMapWriter final : public MapWriter {
 public:
  SafetensorsMapWriter(Output& output, uint64_t keys_at, uint64_t values_at)
      : output_(output), keys_at_(keys_at), values_at_(values_at) {}

  absl::Status Write(const MapEntries& entries) override {
    RETURN_IF_ERROR(Append(entries.keys, keys_at_));
    return Append(entries.values, values_at_);
  }

 private:
  absl::Status Append(const Tensor& rows, uint64_t& at) {
    RETURN_IF_ERROR(output_.Seek(std::exchange(at, at + rows.bytes().size())));
    return output_.Write(rows.bytes());
  }

  Output& output_;
  uint64_t keys_at_;
  uint64_t values_at_;
};

StatusOrPtr<MapWriter> MakeSafetensorsMapWriter(Output& output, const MapInfo& info) {
  if (!output.can_seek()) {
    return InvalidArgument(
        "a map is written to .safetensors out of order, so it needs --output and a plain file");
  }
  const auto stacked = [&](const TensorSpec& row) {
    return TensorSpec{row.dtype, BatchShape(static_cast<size_t>(info.size), row)};
  };
  std::vector<std::pair<std::string_view, TensorSpec>> tensors = {
      {"keys", stacked(info.spec->key)}, {"values", stacked(info.spec->value)}};
  // With the wider elements first both are aligned, which PyTorch needs to map the file.
  const size_t keys =
      ElementBytes(info.spec->key.dtype) < ElementBytes(info.spec->value.dtype) ? 1 : 0;
  if (keys != 0) std::swap(tensors[0], tensors[1]);
  ASSIGN_OR_RETURN(const std::vector<uint64_t> starts, WriteSafetensorsHeader(output, tensors));
  return {std::make_unique<SafetensorsMapWriter>(output, starts[keys], starts[1 - keys])};
}

bool StartsAsSafetensors(const Sample& sample) {
  const std::string_view start = sample.bytes;
  return start.size() > kLengthBytes && start[kLengthBytes] == '{' &&
         LoadUnaligned<uint64_t>(start.data()) <= UINT32_MAX;
}

}  // namespace

const Format kSafetensors = {.name = "safetensors",
                             .is_binary = true,
                             .has_columns = true,
                             .recognises = StartsAsSafetensors,
                             .write_tensor = MakeSafetensorsWriter,
                             .write_map = MakeSafetensorsMapWriter,
                             .open_archive = OpenSafetensors};

}  // namespace tensorops::cli
