#include "client/formats/foreign.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <string>

#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

struct Signature {
  std::string_view magic;
  std::string_view what;
  std::string_view advice;
  size_t offset = 0;
};

constexpr std::string_view kUnpackAdvice =
    "unpack it first, or into a pipe; only gzip is read as it is";
constexpr std::string_view kTableAdvice = "save the table as Parquet or CSV";
constexpr std::string_view kTextAdvice = "save it as UTF-8";

// Signatures are matched only in a file that is not text, so a table may start with any word.
constexpr Signature kSignatures[] = {
    {"\x80\2", "a Python pickle", kPickleAdvice},
    {"\x80\3", "a Python pickle", kPickleAdvice},
    {"\x80\4", "a Python pickle", kPickleAdvice},
    {"\x80\5", "a Python pickle", kPickleAdvice},
    {"\x89HDF\r\n", "HDF5", kArrayAdvice},
    {"CDF\1", "NetCDF", kArrayAdvice},
    {"MATLAB ", "a MATLAB file", kArrayAdvice},
    {"GGUF", "a GGUF model", kArrayAdvice},
    {"TFL3", "a TensorFlow Lite model", kArrayAdvice, 4},
    {"IxF", "a Faiss index", kArrayAdvice},
    {"\xba\x16\x4f\x2f", "a fastText model", "load the .vec file that comes with it"},
    {"ARROW1", "Arrow IPC (Feather)", kTableAdvice},
    {"FEA1", "Arrow IPC (Feather)", kTableAdvice},
    {"\xff\xff\xff\xff", "an Arrow IPC stream", kTableAdvice},
    {"ORC", "ORC", kTableAdvice},
    {"Obj\1", "Avro", kTableAdvice},
    {"SQLite format 3", "an SQLite database", kTableAdvice},
    {"DUCK", "a DuckDB database", kTableAdvice, 8},
    {"X\n\0\0\0"sv, "R data", kTableAdvice},
    {"RDX", "R data", kTableAdvice},
    {"\xd0\xcf\x11\xe0", "an Excel workbook", "save the sheet as CSV in UTF-8"},
    {"%PDF-", "a PDF", kTableAdvice},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", kUnpackAdvice},
    {"\xfd"
     "7zXZ",
     "compressed with xz", kUnpackAdvice},
    {"BZh", "compressed with bzip2", kUnpackAdvice},
    {"\x04\x22\x4d\x18", "compressed with lz4", kUnpackAdvice},
    {"sNaPpY", "compressed with Snappy", kUnpackAdvice, 4},
    {"\x1f\x8b", "compressed with gzip twice", "unpack it once"},
    {"7z\xbc\xaf", "a 7z archive", "unpack it first"},
    {"Rar!", "a RAR archive", "unpack it first"},
    {"ustar", "a tar archive", "unpack it first", 257},
    {"\xff\xfe", "UTF-16 or UTF-32 text, so line 1 is not UTF-8", kTextAdvice},
    {"\xfe\xff", "UTF-16 text, so line 1 is not UTF-8", kTextAdvice},
};

bool HasControlBytes(std::string_view start) {
  return std::any_of(start.begin(), start.end(), [](char byte) {
    return static_cast<unsigned char>(byte) < ' ' &&
           !absl::ascii_isspace(static_cast<unsigned char>(byte));
  });
}

}  // namespace

absl::Status Foreign(std::string_view what, std::string_view advice) {
  return InvalidArgument("it is {}, which is not read here; {}", what, advice);
}

bool StartsAsParquet(std::string_view start) {
  return start.starts_with("PAR1") && HasControlBytes(start.substr(0, 16));
}

absl::Status CheckNotForeign(std::string_view start, std::string_view extension) {
  start = start.substr(0, 512);
  if (start.starts_with("version https://git-lfs")) {
    return Foreign("a Git LFS pointer", "fetch the file itself with `git lfs pull`");
  }
  const std::string lower = absl::AsciiStrToLower(std::string(start));
  if (lower.starts_with("<!doctype html") || lower.starts_with("<?xml ")) {
    return Foreign("HTML or XML", "if it was downloaded, this may be an error page");
  }
  // Pickle's oldest protocols are text, and ONNX is a bare protocol buffer.
  if ((extension == "pkl" || extension == "pickle") && !start.empty() &&
      "(]}c"sv.find(start[0]) != start.npos) {
    return Foreign("a Python pickle", kPickleAdvice);
  }
  if (!HasControlBytes(start)) return absl::OkStatus();
  if (extension == "onnx") return Foreign("an ONNX model", kArrayAdvice);
  if (extension.starts_with("tfrecord")) return Foreign("a TFRecord file", kTableAdvice);
  for (const auto& [magic, what, advice, offset] : kSignatures) {
    if (start.substr(std::min(offset, start.size())).starts_with(magic))
      return Foreign(what, advice);
  }
  return absl::OkStatus();
}

}  // namespace tensorops::cli
