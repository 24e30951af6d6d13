// NumPy's .npy files, versions 1 to 3.

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "client/formats/arrays.h"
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

absl::Status ParseDescription(std::string_view value, ArrayLayout& header) {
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
                         code.starts_with('O') ? "; objects are pickled, and never read: save "
                                                 "array.astype(str), or numpy.stack of the rows"
                                               : "");
}

StatusOrPtr<TensorReader> MakeNpyReader(Input& input, const ReadOptions&, const Selection&) {
  ASSIGN_OR_RETURN(ArrayLayout layout, ReadNpyHeader(input));
  return MakeArrayReader(input, std::move(layout));
}

// Refuses bfloat16, which NumPy lacks, and strings, which it would pad.
StatusOrPtr<TensorWriter> MakeNpyWriter(Output& output, const TensorSpec& spec) {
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
  return {MakeArrayWriter(output)};
}

}  // namespace

absl::StatusOr<ArrayLayout> ReadNpyHeader(Input& input) {
  ASSIGN_OR_RETURN(const std::string_view magic, input.Read(kNpyMagic.size()));
  if (magic != kNpyMagic) return InvalidArgument("it does not start as a .npy file does");
  ASSIGN_OR_RETURN(const std::string_view version, input.ReadExactly(2));
  const int major = static_cast<uint8_t>(version[0]);
  if (major < 1 || major > 3) {
    return InvalidArgument("it has .npy version {}, but needs 1, 2 or 3", major);
  }
  ASSIGN_OR_RETURN(const std::string_view length, input.ReadExactly(major == 1 ? 2 : 4));
  const size_t dict_bytes =
      major == 1 ? LoadUnaligned<uint16_t>(length.data()) : LoadUnaligned<uint32_t>(length.data());
  if (dict_bytes > kMiB) return InvalidArgument("its .npy header claims {} bytes", dict_bytes);
  ASSIGN_OR_RETURN(const std::string_view dict, input.ReadExactly(dict_bytes));
  ArrayLayout header;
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

const Format kNpy = {
    .name = "npy",
    .is_binary = true,
    .recognises = [](const Sample& sample) { return sample.bytes.starts_with(kNpyMagic); },
    .read_tensor = MakeNpyReader,
    .write_tensor = MakeNpyWriter};

}  // namespace tensorops::cli
