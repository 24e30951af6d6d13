#include "client/formats/arrays.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

std::string ToRowMajor(std::string_view column_major, const Shape& shape, size_t item_bytes) {
  std::vector<size_t> strides = {item_bytes};
  for (const int64_t size : shape) strides.push_back(strides.back() * static_cast<size_t>(size));
  std::string row_major;
  row_major.reserve(column_major.size());
  Shape index(shape.size(), 0);
  for (size_t offset = 0; row_major.size() < column_major.size();) {
    row_major.append(column_major.substr(offset, item_bytes));
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
      offset -= strides[axis + 1];
    }
  }
  return row_major;
}

// NumPy pads each string with NULs, and stores text as UTF-32.
absl::StatusOr<Tensor> DecodeStrings(std::string_view bytes, const ArrayLayout& layout,
                                     Shape shape) {
  std::vector<std::string_view> items;
  for (; !bytes.empty(); bytes.remove_prefix(layout.item_bytes)) {
    const std::string_view padded = bytes.substr(0, layout.item_bytes);
    items.push_back(
        padded.substr(0, RoundUp(padded.find_last_not_of('\0') + 1, layout.word_bytes)));
  }
  std::optional<std::string> text;
  if (layout.word_bytes != 1) {
    // Opening a converter costs far more than a word does, so they all go through one.
    std::string joined;
    for (const std::string_view item : items) joined += item;
    text = ToUtf8("UCS-4LE", joined);
    if (!text) return InvalidArgument("it has a string that is not Unicode");
    size_t end = 0;
    for (std::string_view& item : items) {
      const size_t start = end;
      for (size_t left = item.size() / layout.word_bytes; left > 0; --left) {
        end +=
            static_cast<size_t>(std::max(1, std::countl_one(static_cast<uint8_t>((*text)[end]))));
      }
      item = std::string_view(*text).substr(start, end - start);
    }
  }
  return Tensor::Vector<std::string_view>(items).Reshape(std::move(shape));
}

class ArrayReader final : public TensorReader {
 public:
  ArrayReader(std::shared_ptr<Input> input, ArrayLayout layout)
      : input_(std::move(input)),
        layout_(std::move(layout)),
        start_(input_->position()),
        row_bytes_(CountElements(RowSpec(layout_.dtype, layout_.shape).shape).value_or(0) *
                   layout_.item_bytes),
        rows_(layout_.shape.empty() ? 1 : static_cast<size_t>(layout_.shape[0])),
        is_by_column_(layout_.fortran_order && layout_.shape.size() > 1) {}

  absl::Status CheckSize() const {
    // A file's own size bounds its rows, but a pipe's header could claim anything.
    constexpr size_t kLongestRow = 256 * kMiB;
    if (!input_->size() && rows_ > 0 && row_bytes_ > kLongestRow) {
      return InvalidArgument("its header claims rows of {} bytes", row_bytes_);
    }
    return input_->Expect(rows_ * row_bytes_);
  }

  absl::StatusOr<std::optional<Tensor>> Next() override {
    if (std::exchange(started_, true) && rows_read_ == rows_) {
      ASSIGN_OR_RETURN(const std::string_view surplus, input_->Peek(1));
      if (!surplus.empty()) return InvalidArgument("it has more bytes than its shape needs");
      return std::optional<Tensor>();
    }
    size_t rows = rows_ - rows_read_;
    if (row_bytes_ != 0 && (!is_by_column_ || input_->can_seek())) {
      rows = std::min(rows, DivideRoundingUp(kBatchBytes, row_bytes_));
    }
    Shape shape = layout_.shape;
    if (!shape.empty()) shape[0] = static_cast<int64_t>(rows);
    ASSIGN_OR_RETURN(std::string_view bytes, input_->ReadExactly(rows * row_bytes_));

    std::string rearranged;
    if (is_by_column_ && rows != rows_) {
      ASSIGN_OR_RETURN(rearranged, GatherColumns(rows));
      bytes = rearranged;
    }
    rows_read_ += rows;
    if (is_by_column_) bytes = rearranged = ToRowMajor(bytes, shape, layout_.item_bytes);
    if (layout_.big_endian) {
      bytes = rearranged = std::string(bytes);
      for (size_t at = 0; at < rearranged.size(); at += layout_.word_bytes) {
        std::reverse(rearranged.data() + at, rearranged.data() + at + layout_.word_bytes);
      }
    }
    ASSIGN_OR_RETURN(Tensor batch, layout_.dtype == DType::kString
                                       ? DecodeStrings(bytes, layout_, std::move(shape))
                                       : Tensor::FromBytes(layout_.dtype, std::move(shape), bytes));
    return std::optional(std::move(batch));
  }

 private:
  // For an array in Fortran order: reads the next `rows` elements of each column.
  absl::StatusOr<std::string> GatherColumns(size_t rows) const {
    const size_t item = layout_.item_bytes;
    std::string bytes(rows * row_bytes_, '\0');
    for (size_t column = 0; column < row_bytes_ / item; ++column) {
      RETURN_IF_ERROR(input_->ReadAt(start_ + (column * rows_ + rows_read_) * item,
                                     {bytes.data() + column * rows * item, rows * item}));
    }
    return bytes;
  }

  const std::shared_ptr<Input> input_;
  const ArrayLayout layout_;
  const uint64_t start_;
  const size_t row_bytes_;
  const size_t rows_;
  const bool is_by_column_;
  size_t rows_read_ = 0;
  bool started_ = false;
};

class ArrayWriter final : public TensorWriter {
 public:
  explicit ArrayWriter(Output& output) : output_(output) {}
  absl::Status Write(const Tensor& rows) override { return output_.Write(rows.bytes()); }

 private:
  Output& output_;
};

using Members = std::vector<Archive::Member>;

template <typename Matches>
std::vector<size_t> FindMembers(const Members& members, Matches matches) {
  std::vector<size_t> found;
  for (size_t i = 0; i < members.size(); ++i) {
    if (matches(members[i])) found.push_back(i);
  }
  return found;
}

bool IsNamedAsKeys(const Archive::Member& member) {
  constexpr std::array kKeyNames = {"key", "keys", "id", "ids", "tokens", "vocab", "words"};
  return std::count(kKeyNames.begin(), kKeyNames.end(), absl::AsciiStrToLower(member.name)) != 0;
}

// Those with the most rows come first, because in a model they are the embedding tables.
std::string ListArrays(const Members& members) {
  constexpr size_t kShown = 8;
  std::vector<size_t> order = FindMembers(members, [](const Archive::Member&) { return true; });
  const auto rows = [&](size_t i) {
    return members[i].spec.ok() && !members[i].spec->shape.empty() ? members[i].spec->shape[0] : 0;
  };
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return std::pair(-rows(a), a) < std::pair(-rows(b), b); });
  std::vector<std::string> texts;
  for (size_t i = 0; i < std::min(order.size(), kShown); ++i) {
    // Quoted would shorten the names, but the user has to type one.
    const auto& [name, spec] = members[order[i]];
    texts.push_back(fmt::format("\"{}\" ({})", Printable(name.substr(0, 200)),
                                spec.ok() ? NameOf(*spec) : "unreadable"));
  }
  if (order.size() > kShown) texts.push_back(fmt::format("and {} more", order.size() - kShown));
  return texts.empty() ? "none" : fmt::format("{}", fmt::join(texts, ", "));
}

// The array that `selection` names, else the only one of `candidates`.
absl::StatusOr<size_t> ChooseAmong(const Members& members, const Selection& selection,
                                   std::vector<size_t> candidates) {
  if (!selection.columns.empty()) {
    const std::string name = fmt::format("{}", fmt::join(selection.columns, ","));
    candidates = FindMembers(members, [&](const auto& member) { return member.name == name; });
    if (candidates.size() == 1) return candidates[0];
    return InvalidArgument("it has no one array named {}; it has {}", Quoted(name),
                           ListArrays(members));
  }
  if (candidates.size() == 1) return candidates[0];
  if (members.empty()) return InvalidArgument("it has no arrays");
  return InvalidArgument("{}; it has {}",
                         selection.columns_option.empty()
                             ? "it needs to hold one array"
                             : fmt::format("give {} to say which array", selection.columns_option),
                         ListArrays(members));
}

}  // namespace

StatusOrPtr<TensorReader> MakeArrayReader(std::shared_ptr<Input> input, ArrayLayout layout) {
  auto reader = std::make_unique<ArrayReader>(std::move(input), std::move(layout));
  RETURN_IF_ERROR(reader->CheckSize());
  return {std::move(reader)};
}

StatusOrPtr<TensorReader> MakeArrayReader(Input& input, ArrayLayout layout) {
  return MakeArrayReader({std::shared_ptr<Input>(), &input}, std::move(layout));
}

std::unique_ptr<TensorWriter> MakeArrayWriter(Output& output) {
  return std::make_unique<ArrayWriter>(output);
}

absl::Status CheckSeekable(const Input& input, std::string_view format) {
  if (input.can_seek()) return absl::OkStatus();
  return InvalidArgument(
      "{} is read out of order, so it needs a plain file that is not empty, and not a pipe or gzip",
      format);
}

absl::StatusOr<size_t> ChooseArray(const Archive& archive, const Selection& selection) {
  const Members& members = archive.members();
  return ChooseAmong(members, selection, FindMembers(members, [&](const Archive::Member& member) {
                       return members.size() == 1 ||
                              (selection.type.is_key && IsNamedAsKeys(member));
                     }));
}

absl::StatusOr<MapArrays> ChooseMapArrays(const Archive& archive, const MapSelection& selection) {
  const Members& members = archive.members();
  MapArrays arrays;
  const std::vector<size_t> named_as_keys = FindMembers(members, IsNamedAsKeys);
  if (!selection.keys.columns.empty() || (!named_as_keys.empty() && members.size() > 1)) {
    ASSIGN_OR_RETURN(arrays.keys, ChooseAmong(members, selection.keys, named_as_keys));
  }
  const std::vector<size_t> others = FindMembers(members, [&](const Archive::Member& member) {
    return !arrays.keys || &member != &members[*arrays.keys];
  });
  ASSIGN_OR_RETURN(arrays.values, ChooseAmong(members, selection.values, others));
  const absl::StatusOr<TensorSpec>& values = members[arrays.values].spec;
  if (arrays.keys || !values.ok() || values->shape.empty()) return arrays;

  for (const size_t other : others) {
    const absl::StatusOr<TensorSpec>& spec = members[other].spec;
    if (other == arrays.values || !spec.ok() || spec->shape != Shape{values->shape[0]} ||
        !(IsInteger(spec->dtype) || spec->dtype == DType::kString)) {
      continue;
    }
    return InvalidArgument(
        "the keys could be the array {} or the row numbers; give --key-columns for the one, or "
        "give the file as --values for the other",
        Quoted(members[other].name));
  }
  return arrays;
}

}  // namespace tensorops::cli
