// NumPy's .npy files, versions 1 to 3.

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

constexpr std::array<std::pair<DType, std::string_view>, 14> kTypeCodes = {{
    {DType::kHalf, "f2"},
    {DType::kFloat, "f4"},
    {DType::kDouble, "f8"},
    {DType::kInt8, "i1"},
    {DType::kInt16, "i2"},
    {DType::kInt32, "i4"},
    {DType::kInt64, "i8"},
    {DType::kUint8, "u1"},
    {DType::kUint16, "u2"},
    {DType::kUint32, "u4"},
    {DType::kUint64, "u8"},
    {DType::kBool, "b1"},
    {DType::kComplex64, "c8"},
    {DType::kComplex128, "c16"},
}};

struct Header {
  DType dtype = DType::kFloat;
  size_t item_bytes = 0;
  // The unit that has a byte order: a number, half of a complex one, or a character.
  size_t word_bytes = 0;
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape;
};

// The header is a Python dict. This gives what follows `key` and its colon, up to the dict's end.
absl::StatusOr<std::string_view> FindValue(std::string_view dict, std::string_view key) {
  size_t at = std::min(dict.find(fmt::format("'{}'", key)), dict.find(fmt::format("\"{}\"", key)));
  if (at != dict.npos) at = dict.find_first_not_of(": ", at + key.size() + 2);
  if (at == dict.npos) return InvalidArgument("its .npy header has no {}", key);
  return dict.substr(at);
}

// The text between the first byte of `value` and the first of `closers` after it.
std::string_view Enclosed(std::string_view value, std::string_view closers) {
  value.remove_prefix(1);
  return value.substr(0, value.find_first_of(closers));
}

absl::Status ParseDescription(std::string_view value, Header& header) {
  if (value.starts_with('[')) {
    return InvalidArgument("it holds records; save each field as an array of its own");
  }
  const std::string_view description = Enclosed(value, "'\"");
  header.big_endian = description.starts_with('>');
  const std::string_view code = description.substr(description.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const auto& [dtype, candidate] : kTypeCodes) {
    if (code != candidate) continue;
    header.dtype = dtype;
    header.item_bytes = ElementBytes(dtype);
    header.word_bytes = header.item_bytes / (code[0] == 'c' ? 2 : 1);
    return absl::OkStatus();
  }
  uint32_t width = 0;
  if ((code.starts_with('S') || code.starts_with('U')) &&
      absl::SimpleAtoi(std::string(code.substr(1)), &width) && width > 0) {
    header.dtype = DType::kString;
    header.word_bytes = code[0] == 'U' ? 4 : 1;
    header.item_bytes = width * header.word_bytes;
    return absl::OkStatus();
  }
  return InvalidArgument("it has the dtype {}, but needs numbers, bools or strings{}",
                         Quoted(description),
                         code.starts_with('O') ? "; save array.astype(str) instead" : "");
}

absl::StatusOr<Header> ReadHeader(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view magic, input.Read(kNpyMagic.size()));
  if (magic != kNpyMagic) return InvalidArgument("it does not start as a .npy file does");
  ASSIGN_OR_RETURN(const std::string_view version, input.ReadExactly(2));
  const int major = static_cast<uint8_t>(version[0]);
  if (major < 1 || major > 3) {
    return InvalidArgument("it has .npy version {}, but needs 1, 2 or 3", major);
  }
  ASSIGN_OR_RETURN(const std::string_view length, input.ReadExactly(major == 1 ? 2 : 4));
  ASSIGN_OR_RETURN(const std::string_view dict,
                   input.ReadExactly(major == 1 ? LoadUnaligned<uint16_t>(length.data())
                                                : LoadUnaligned<uint32_t>(length.data())));
  Header header;
  ASSIGN_OR_RETURN(const std::string_view description, FindValue(dict, "descr"));
  RETURN_IF_ERROR(ParseDescription(description, header));
  ASSIGN_OR_RETURN(const std::string_view order, FindValue(dict, "fortran_order"));
  ASSIGN_OR_RETURN(const std::string_view shape, FindValue(dict, "shape"));
  header.fortran_order = order.starts_with("True");
  if (!shape.starts_with('(') || !(header.fortran_order || order.starts_with("False"))) {
    return InvalidArgument("its .npy header is damaged: {}", Quoted(dict));
  }
  ASSIGN_OR_RETURN(header.shape, ParseSizes(Enclosed(shape, ")")));
  RETURN_IF_ERROR(
      CountElements(Concatenate(header.shape, {static_cast<int64_t>(header.item_bytes)})).status());
  return header;
}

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
absl::StatusOr<Tensor> DecodeStrings(std::string_view bytes, const Header& header, Shape shape) {
  std::vector<std::string> strings;
  for (; !bytes.empty(); bytes.remove_prefix(header.item_bytes)) {
    const std::string_view padded = bytes.substr(0, header.item_bytes);
    const std::string_view item =
        padded.substr(0, RoundUp(padded.find_last_not_of('\0') + 1, header.word_bytes));
    std::optional<std::string> text =
        header.word_bytes == 1 ? std::string(item) : ToUtf8("UCS-4LE", item);
    if (!text) return InvalidArgument("it has a string that is not Unicode: {}", Quoted(item));
    strings.push_back(*std::move(text));
  }
  const std::vector<std::string_view> views(strings.begin(), strings.end());
  return Tensor::Vector<std::string_view>(views).Reshape(std::move(shape));
}

class NpyReader final : public TensorReader {
 public:
  NpyReader(Input& input, Header header)
      : input_(input),
        header_(std::move(header)),
        row_bytes_(*CountElements(RowSpec(header_.dtype, header_.shape).shape) *
                   header_.item_bytes),
        rows_left_(header_.shape.empty() ? 1 : static_cast<size_t>(header_.shape[0])) {}

  absl::StatusOr<std::optional<Tensor>> Next() override {
    if (std::exchange(started_, true) && rows_left_ == 0) {
      ASSIGN_OR_RETURN(const std::string_view surplus, input_.Peek(1));
      if (!surplus.empty()) return InvalidArgument("it has more bytes than its shape needs");
      return std::optional<Tensor>();
    }
    const size_t rows = header_.fortran_order || row_bytes_ == 0
                            ? rows_left_
                            : std::min(rows_left_, DivideRoundingUp(kBatchBytes, row_bytes_));
    rows_left_ -= rows;
    Shape shape = header_.shape;
    if (!shape.empty()) shape[0] = static_cast<int64_t>(rows);
    ASSIGN_OR_RETURN(std::string_view bytes, input_.ReadExactly(rows * row_bytes_));

    std::string rearranged;
    if (header_.fortran_order) bytes = rearranged = ToRowMajor(bytes, shape, header_.item_bytes);
    if (header_.big_endian) {
      bytes = rearranged = std::string(bytes);
      for (size_t at = 0; at < rearranged.size(); at += header_.word_bytes) {
        std::reverse(rearranged.data() + at, rearranged.data() + at + header_.word_bytes);
      }
    }
    ASSIGN_OR_RETURN(Tensor batch, header_.dtype == DType::kString
                                       ? DecodeStrings(bytes, header_, std::move(shape))
                                       : Tensor::FromBytes(header_.dtype, std::move(shape), bytes));
    return std::optional(std::move(batch));
  }

 private:
  Input& input_;
  const Header header_;
  const size_t row_bytes_;
  size_t rows_left_;
  bool started_ = false;
};

class NpyWriter final : public TensorWriter {
 public:
  explicit NpyWriter(Output& output) : output_(output) {}
  absl::Status Write(const Tensor& rows) override { return output_.Write(rows.bytes()); }

 private:
  Output& output_;
};

// Takes either byte order, and fixed-width strings. An array in Fortran order is read whole,
// because each of its rows is spread over all of the file. Pickled objects are refused.
Made<TensorReader> MakeNpyReader(Input& input, const ReadOptions&, const Selection&) {
  ASSIGN_OR_RETURN(Header header, ReadHeader(input));
  return {std::make_unique<NpyReader>(input, std::move(header))};
}

// Refuses bfloat16, which NumPy lacks, and strings, which it would pad.
Made<TensorWriter> MakeNpyWriter(Output& output, const TensorSpec& spec) {
  const auto* const code =
      std::find_if(kTypeCodes.begin(), kTypeCodes.end(),
                   [&](const auto& entry) { return entry.first == spec.dtype; });
  if (code == kTypeCodes.end()) {
    return InvalidArgument("{} cannot be written as .npy; use csv, tsv, json or pb",
                           NameOf(spec.dtype));
  }
  std::string dict = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 ElementBytes(spec.dtype) == 1 ? '|' : '<', code->second,
                                 fmt::join(spec.shape, ", "), spec.shape.size() == 1 ? "," : "");
  std::string header(kNpyMagic);
  header += {'\1', '\0'};
  // Spaces and a newline bring the elements to a multiple of 64 bytes.
  const size_t prefix_bytes = header.size() + sizeof(uint16_t);
  dict.resize(RoundUp(prefix_bytes + dict.size() + 1, 64) - prefix_bytes, ' ');
  dict.back() = '\n';
  AppendRaw(header, static_cast<uint16_t>(dict.size()));
  RETURN_IF_ERROR(output.Write(header + dict));
  return {std::make_unique<NpyWriter>(output)};
}

}  // namespace

const Format kNpy = {
    .name = "npy",
    .is_binary = true,
    .recognises = [](std::string_view start) { return start.starts_with(kNpyMagic); },
    .read_tensor = MakeNpyReader,
    .write_tensor = MakeNpyWriter};

}  // namespace tensorops::cli
