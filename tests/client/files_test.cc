// The command's readers and writers, without a server.

#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>

#include "client/formats/files.h"
#include "client/io/literal.h"
#include "client/io/text.h"
#include "core/tensor/convert.h"
#include "tests/client/files.h"
#include "tests/support/matchers.h"
#include "tests/support/temp_dir.h"

namespace tensorops::cli {
namespace {

using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

Tensor KeysOf(std::string_view bytes) { return Must(Load(bytes)).batches.at(0).keys; }

std::vector<DType> AllDTypes() {
  std::vector<DType> dtypes;
  for (int number = 0; number < 32; ++number) {
    if (const auto dtype = DTypeFromNumber(number)) dtypes.push_back(*dtype);
  }
  return dtypes;
}

// Of shape [3, 2, 2]. The floats are finite, because text keeps no NaN's payload.
Tensor Awkward(DType dtype) {
  if (dtype == DType::kString) {
    return Shaped({3, 2, 2}, Strings{"", " a ", "=1+1", "'", "\"", "a,b;c\t", "x\r\ny", "007",
                                     "caf\xc3\xa9", "NaN", "# ", "a\0b"sv});
  }
  std::mt19937 random(static_cast<uint32_t>(dtype));
  const bool is_float = NameOf(dtype).find("int") == std::string_view::npos;
  std::string bytes(12 * ElementBytes(dtype), '\0');
  for (char& byte : bytes) {
    byte = static_cast<char>(random() & (dtype == DType::kBool ? 1 : is_float ? 0xbf : 0xff));
  }
  return Must(Tensor::FromBytes(dtype, {3, 2, 2}, bytes));
}

TEST(Inline, InfersShapeAndDType) {
  EXPECT_EQ(Must(Inline("[[-5,10000],[150, +10]]")), Shaped<int64_t>({2, 2}, {-5, 10000, 150, 10}));
  EXPECT_EQ(Must(Inline("0, 1.5,-inf")), Vec<float>({0, 1.5, -INFINITY}));
  EXPECT_EQ(Must(Inline("18446744073709551615")), Tensor::Scalar(UINT64_MAX));
  EXPECT_EQ(Must(Inline("[true,False]")), Tensor::Vector({true, false}));
  EXPECT_EQ(Must(Inline(R"(New York, '7', "a,\n")")), Vec(Strings{"New York", "7", "a,\n"}));
  EXPECT_EQ(Must(Inline("[]", DType::kInt8)), Vec<int8_t>({}));
}

TEST(Inline, PointsAtEachFault) {
  EXPECT_THAT(Inline("[[1,2],[3]]"), IsInvalid("element [1] is a list of 1"));
  EXPECT_THAT(Inline("[[1,2],[3,x]]"), IsInvalid("element [1][1] is \"x\""));
  EXPECT_THAT(Inline("[1,2"), IsInvalid("needs a comma or ] at character 5"));
  EXPECT_THAT(Inline("[1 2 3]"), IsInvalid("commas between the numbers"));
  EXPECT_THAT(Inline(""), IsInvalid("needs a value"));
  EXPECT_THAT(Inline(std::string(100'000, '[')), IsInvalid("less nesting"));
}

TEST(Numbers, NeverChangeSilently) {
  EXPECT_THAT(Inline("300", DType::kUint8), IsInvalid("uint8 cannot hold"));
  EXPECT_THAT(Inline("1.5", DType::kInt32), IsInvalid("int32 cannot hold"));
  EXPECT_THAT(Inline("1e39"), IsInvalid("float32 cannot hold"));
  EXPECT_THAT(Inline("65520", DType::kHalf), IsInvalid("float16 cannot hold"));
  EXPECT_THAT(Inline("16777217, 0.5"), IsInvalid("float32 cannot hold"));
  EXPECT_THAT(Inline("9007199254740992.0", DType::kInt64), IsInvalid("int64 cannot hold"));
  EXPECT_EQ(Must(Inline("7.00", DType::kInt64)), Tensor::Scalar<int64_t>(7));
  EXPECT_THAT(Convert(Vec<double>({1, 1e300}), DType::kFloat), IsInvalid("element 1 is 1e+300"));
  EXPECT_THAT(Convert(Vec<int64_t>({-1}), DType::kUint64), IsInvalid("uint64 cannot hold"));
  EXPECT_EQ(Must(Convert(Vec<double>({0.1}), DType::kFloat)), Vec<float>({0.1f}));
}

TEST(Numbers, AreConvertedAsAsked) {
  // By way of a double this would be a tie, and round down.
  constexpr int64_t kJustPastATie = (int64_t{1} << 60) + (int64_t{1} << 36) + 1;
  EXPECT_EQ(Must(Convert(Vec<int64_t>({16777217, kJustPastATie}), DType::kFloat)),
            Vec<float>({0x1p24f, 0x1p60f + 0x1p37f}));
  EXPECT_EQ(Must(Convert(Vec<float>({0x1p35f}), DType::kInt64)), Vec<int64_t>({int64_t{1} << 35}));
  EXPECT_EQ(Must(Convert(Vec<Half>({{0x7bff}}), DType::kInt32)), Vec<int32_t>({65504}));
  EXPECT_THAT(Convert(Vec<double>({0x1p53}), DType::kInt64), IsInvalid("int64 cannot hold"));
  EXPECT_THAT(Convert(Vec<float>({0.5}), DType::kInt64, 7), IsInvalid("element 7 is 0.5"));
  EXPECT_THAT(Convert(Vec<int32_t>({65520}), DType::kHalf), IsInvalid("float16 cannot hold"));
  EXPECT_EQ(Must(Convert(Vec<int8_t>({7}), DType::kString)), Vec(Strings{"7"}));
}

// Each finite value survives text, and each midpoint goes to its even neighbour.
template <typename T>
void CheckEvery16BitFloat() {
  for (uint16_t bits = 0; bits + 1 < Float16Layout<T>::kInfinity; ++bits) {
    const Tensor negative = Tensor::Scalar(T{static_cast<uint16_t>(bits | 0x8000)});
    ASSERT_EQ(Must(Inline(ElementText(negative, 0), DTypeOf<T>())), negative);
    const double midpoint = (Widen(T{bits}) + Widen(T{static_cast<uint16_t>(bits + 1)})) / 2;
    ASSERT_EQ(Narrow<T>(midpoint).bits, bits + bits % 2);
    ASSERT_EQ(Narrow<T>(std::nextafter(midpoint, 0)).bits, bits);
  }
}

TEST(Numbers, RoundTo16BitsCorrectly) {
  EXPECT_EQ(Widen(Half{0x7bff}), 65504);
  EXPECT_EQ(Widen(Half{1}), 0x1p-24);
  EXPECT_EQ(Widen(Bfloat16{0xbfc0}), -1.5);
  CheckEvery16BitFloat<Half>();
  CheckEvery16BitFloat<Bfloat16>();
}

TEST(Npy, ReadsWhatNumPyWrote) {
  std::vector<int16_t> counting(24);
  std::iota(counting.begin(), counting.end(), 0);
  EXPECT_EQ(Must(Read(Seed("npy/fortran_big_endian.npy"))), Shaped({2, 3, 4}, counting));
  EXPECT_EQ(Must(Read(Seed("npy/float16.npy"))),
            Must(Inline("[[0.5,-2],[65504,0.1]]", DType::kHalf)));
  EXPECT_EQ(Must(Read(Seed("npy/complex_big_endian.npy"))),
            Must(Inline("1+2j, -0-3.5j", DType::kComplex64)));
  EXPECT_EQ(Must(Read(Seed("npy/unicode.npy"))), Vec(Strings{"a", "\u0100\u00e9\U0001F600", ""}));
  EXPECT_EQ(Must(Read(Seed("npy/bytes.npy"))), Vec(Strings{"a\0b"sv, "\xff"}));
  EXPECT_EQ(Must(Read(Seed("npy/scalar.npy"))), Tensor::Scalar(UINT64_MAX));
}

TEST(Npy, WritesTheBytesThatNumPyDoes) {
  for (const std::string& bytes : {Seed("npy/float16.npy"), Seed("npy/scalar.npy")}) {
    EXPECT_EQ(Must(Written(kNpy, Must(Read(bytes)))), bytes);
  }
}

TEST(Npy, RefusesDamage) {
  const std::string whole = Seed("npy/float16.npy");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(Read(whole.substr(0, size), {&kNpy}), IsInvalid("file: ")) << size;
  }
  EXPECT_THAT(Read(whole + "x"), IsInvalid("more bytes than its shape needs"));
  const auto edited = [&](std::string_view old_text, std::string_view new_text) {
    return std::string(whole).replace(whole.find(old_text), new_text.size(), new_text);
  };
  EXPECT_THAT(Read(edited("(2, 2)", "(99999999999999, 2)}")), IsInvalid("cut short"));
  EXPECT_THAT(Read(edited("'<f2'", "'|O' ")), IsInvalid("astype(str)"));
}

TEST(Proto, ReadsWhatTensorFlowWrote) {
  EXPECT_EQ(Must(Read(Seed("proto/matrix.pb"))), Shaped<int32_t>({2, 2}, {1, 2, 3, 4}));
  EXPECT_EQ(Must(Read(Seed("proto/strings.pb"))), Vec(Strings{"a", "bc"}));
  EXPECT_EQ(Must(Read(Seed("proto/constant.pb"))), Vec<float>({1.5, 1.5, 1.5}));
  EXPECT_THAT(Read(Seed("proto/constant.pb"), {}, {{.is_key = true}}), IsInvalid("needs 3"));
}

TEST(Tensors, ReadBackAsTheyWereWritten) {
  for (const DType dtype : AllDTypes()) {
    const Tensor tensor = Awkward(dtype);
    for (const Format* const format : {&kCsv, &kTsv, &kProto}) {
      EXPECT_EQ(Must(Read(Must(Written(*format, tensor)))), tensor);
    }
    EXPECT_EQ(Must(Read(Must(Written(kJson, tensor)), {}, {{.dtype = dtype}})), tensor);
    if (dtype == DType::kString || dtype == DType::kBfloat16) {
      EXPECT_THAT(Written(kNpy, tensor), IsInvalid("cannot be written as .npy"));
    } else {
      EXPECT_EQ(Must(Read(Must(Written(kNpy, tensor)))), tensor);
    }
  }
}

TEST(Tensors, SpanManyBatches) {
  std::vector<int64_t> values(300'000);
  std::iota(values.begin(), values.end(), int64_t{1} << 60);
  const Tensor tensor = Shaped({100'000, 3}, values);
  EXPECT_EQ(Must(Read(Must(Written(kNpy, tensor)))), tensor);
  const std::string table = Must(Written(kCsv, tensor));
  EXPECT_EQ(Must(Read(table)), tensor);
  EXPECT_THAT(Read(table + "1,2,x\n"), IsInvalid("line 100002, column 3"));
}

TEST(Tables, GiveOneResultHoweverTheyWereSaved) {
  for (const std::string_view table : {
           "9007199254740993,0.5,2\n7,-1,3\n",
           "id,x,y\n9007199254740993,0.5,2\n7,-1,3",
           "\xef\xbb\xbf\"id\";x;y\r\n\r\n9007199254740993;0.5;2\r\n7;-1;3\r\n;;\r\n\r\n",
           "\ufeff9007199254740993\t0.5\t2\r7\t-1\t3\r",
           "sep=|\nid|x, in cm|y\n9007199254740993|0.5|2\n7|-1|3\n",
           "# made today\n# id,x,y\n 9007199254740993 , \"0.5\" , 2 ,\n7,-1,3,\n",
           "Stock,,\n,,\nid,x,y\n9007199254740993,5E-01,2.0\n7,-1,+3\n",
           "x,key,y\n0.5,9007199254740993,2\n-1,7,3\n",
           "x,item_id,y\n0.5,9007199254740993,2\n-1,7,3\n",
           "v,ID\n[0.5 2],9007199254740993\n[-1 3],7\n",
           ",x,y\n9007199254740993,0.5,2\n7,-1,3\n",
           R"({"9007199254740993": [0.5, 2], "7": [-1, 3]})",
           R"([{"key": 9007199254740993, "value": [0.5, 2]}, {"value": [-1, 3], "key": 7}])",
           R"([{"id": 9007199254740993, "v": [0.5, 2]}, {"id": 7, "v": [-1, 3]}])",
           R"([{"x": 0.5, "id": 9007199254740993, "y": 2}, {"x": -1, "id": 7, "y": 3}])",
       }) {
    SCOPED_TRACE(table);
    const MapEntries entries = Must(Load(table)).batches.at(0);
    EXPECT_EQ(entries.keys, Vec<int64_t>({9007199254740993, 7}));
    EXPECT_EQ(entries.values, Shaped<float>({2, 2}, {0.5, 2, -1, 3}));
  }
}

TEST(Tables, NameTheLineAndTheCause) {
  const std::vector<std::pair<std::string_view, std::string>> cases = {
      {"id,x\r\n\r\n1,2\r\n2,n/a\r\n3,4\r\n", R"(line 4, column 2 ("x") is "n/a")"},
      {"id,x\n\"a\nb\",2\nc\n", "line 4, column 2 (\"x\") has no value"},
      {"id,x\n1,2\n2,3,4\n", "line 3 has 3 fields, but line 1 has 2"},
      {"id,x\n1,2\n2,\"3\n", "line 3, column 2 has a stray or unclosed quote"},
      {"id;x\n1;1,5\n2;2,5\n", "give --decimal-comma"},
      {"id,x\n1.23457E+18,1\n", "a spreadsheet may have rounded it"},
      {"id,x\n1,2\n2,3\nTotal,5\n", "line 4, column 1"},
      {"name,x\na,2\nb,3\nTotal,5\n", "line 4 looks like a row of totals"},
      {"1 0.1 0.2\n2 0.3 0.4\n", "give --delimiter ' '"},
      {"[NaN]", "NaN and Infinity in quotes"},
      {"1,oops,3\n2,4,5\n3,4,5\n", "line 1, which starts with \"1\", could be a header"},
      {"word,0,1\na,0.5,1.5\n", "could be a header"},
      {"cat,chat\ndog,chien\n", "give --header or --no-header"},
      {"id,x\ncaf\xe9,1\n", "line 2, column 1 (\"id\") is \"caf\\xe9\", which is not UTF-8"},
      {"\xff\xfei\0d\0\n\0"sv, "line 1 is not UTF-8"},
      {"{\"a\": 1,\n \"b\": }", "line 2"},
      {R"({"a": [1], "b": [1, 2]})", "entry 2's value: the value is a list of 2"},
      {"[[1, [2]]]", "entry 1: it has no member \"key\""},
      {R"({"keys": [1], "values": [2]})", "--keys and --values"},
      {R"([{"a": 1, "b": 2, "value": 3}])", "entry 1: it has no member \"key\"; --key-columns"},
  };
  for (const auto& [file, message] : cases) EXPECT_THAT(Load(file), IsInvalid(message)) << file;
}

TEST(Tables, FollowTheOptions) {
  EXPECT_EQ(Must(Read("x;y\n1,5;2\n", {.decimal_comma = true})), Shaped<float>({1, 2}, {1.5, 2}));
  EXPECT_EQ(Must(Read("1,5\n2,5\n", {.decimal_comma = true})), Vec<float>({1.5, 2.5}));
  EXPECT_THAT(Read("1.234;2\n", {.decimal_comma = true}), IsInvalid("has a point"));
  EXPECT_EQ(Must(Read("1 2\n", {.delimiter = ' '})), Shaped<int64_t>({1, 2}, {1, 2}));
  EXPECT_EQ(Must(Read("a\nb\n", {.has_header = false})), Vec(Strings{"a", "b"}));
  const std::string_view table = "name,a,b,c\nx,1,2,3\n";
  EXPECT_EQ(Must(Read(table, {}, {.columns = {"c", "2-3"}})), Shaped<int64_t>({1, 3}, {3, 1, 2}));
  EXPECT_THAT(Read(table, {}, {.columns = {"d"}}), IsInvalid(R"(named "name", "a")"));
  EXPECT_THAT(Read(table, {}, {.columns_option = "--columns"}), IsInvalid("--columns chooses"));
  EXPECT_EQ(Must(Read("1;2\n", {&kTsv})), Shaped<int64_t>({1, 2}, {1, 2}));
  EXPECT_THAT(Read(",a\n0,1\n"), IsInvalid("--columns 2-2"));
}

TEST(Keys, AreNamesRatherThanAmounts) {
  EXPECT_EQ(KeysOf("01234,1\n90210,2\n"), Vec(Strings{"01234", "90210"}));
  EXPECT_EQ(KeysOf("the,1\n1990,2\nnan,3\nof,4\n#tag,5\n"),
            Vec(Strings{"the", "1990", "nan", "of", "#tag"}));
  EXPECT_EQ(KeysOf("18446744073709551615,1\n0,2\n"), Vec<uint64_t>({UINT64_MAX, 0}));
  EXPECT_EQ(KeysOf("18446744073709551616,1\n"), Vec(Strings{"18446744073709551616"}));
}

TEST(Maps, LoadBackAsTheyWereExported) {
  for (const DType dtype : AllDTypes()) {
    const MapEntries entries = {Must(Awkward(dtype).Rows(0, 1).Reshape({4})),
                                Must(Awkward(dtype).Reshape({4, 1, 3}))};
    const MapSpec spec = {{dtype}, {dtype, {1, 3}}};
    for (const Format* const format : {&kCsv, &kTsv, &kJson, &kProto}) {
      SCOPED_TRACE(fmt::format("{} in format {}", NameOf(dtype), format->name));
      const Loaded full =
          Must(Load(Must(Exported(*format, {"m", spec, 1, 4}, {entries})), {format}));
      EXPECT_EQ(full.spec, spec);
      EXPECT_EQ(full.batches.at(0).keys, entries.keys);
      EXPECT_EQ(full.batches.at(0).values, entries.values);
      EXPECT_EQ(Must(Load(Must(Exported(*format, {"m", spec}, {})), {format})).spec, spec);
    }
  }
}

TEST(Maps, AreNotTakenFromACutProtoFile) {
  const MapEntries entry = {Tensor::Scalar(7), Awkward(DType::kHalf)};
  const std::string whole = Must(Exported(kProto, {"m", {}, 1, 2}, {entry, entry}));
  EXPECT_EQ(Must(Load(whole, {&kProto})).batches.at(1).values, entry.values);
  for (size_t size = 1; size < whole.size(); ++size) {
    EXPECT_THAT(Load(whole.substr(0, size), {&kProto}), IsInvalid("file: it ")) << size;
  }
}

TEST(Maps, AreNotTakenFromAnExportedTableThatIsCutInsideALine) {
  const MapInfo info = {"m", MapSpec{{DType::kString}, {DType::kFloat}}, 1, 2};
  const MapEntries entries = {Vec(Strings{"a", "b"}), Vec<float>({0.75, 1.25})};
  for (const Format* const format : {&kCsv, &kTsv}) {
    const std::string whole = Must(Exported(*format, info, {entries}));
    for (size_t size = whole.find('\n'); size < whole.size(); ++size) {
      if (whole[size - 1] == '\n') continue;
      EXPECT_FALSE(Load(whole.substr(0, size), {format}).ok()) << size;
    }
    EXPECT_THAT(Load(whole.substr(0, whole.size() - 2), {format}), IsInvalid("cut short"));
  }
  const std::string tensor = Must(Written(kCsv, entries.values));
  EXPECT_THAT(Read(tensor.substr(0, tensor.size() - 2)), IsInvalid("cut short"));
}

TEST(Maps, AreNotTakenFromATableWhoseExportFailedBetweenBatches) {
  const MapInfo info = {"m", MapSpec{{DType::kInt64}, {DType::kFloat}}, 1, 2};
  const std::string unfinished = Must(Capture([&](Output& output) {
    return Must(MakeMapWriter(output, kCsv, info))->Write({Vec<int64_t>({1}), Vec<float>({2})});
  }));
  EXPECT_THAT(Load(unfinished), IsInvalid("cut short"));
}

TEST(Maps, NeedAsManyValuesAsKeys) {
  Input keys = Input::FromBytes("keys", "1\n2\n3\n");
  Input values = Input::FromBytes("values", "[1, 2]");
  Loaded loaded;
  EXPECT_THAT(ReadMapPair(&keys, &values, {}, {}, loaded),
              IsInvalid("values ends after 2 rows, but keys has more"));
}

TEST(Text, StaysTextInASpreadsheetOrATerminal) {
  EXPECT_EQ(Must(Written(kCsv, Vec(Strings{"=cmd()", " @a", "-1", "ok"}))),
            "value:string\n\"'=cmd()\"\n\"' @a\"\n\"'-1\"\n\"ok\"\n");
  EXPECT_EQ(Must(Written(kTable, Vec(Strings{"\x1b[2J\n", "caf\xc3\xa9\xc2\x9b", "\x9b"}))),
            "string[3]\n\"\\x1b[2J\\x0a\"\n\"caf\xc3\xa9\\xc2\\x9b\"\n\"\\x9b\"\n");
  EXPECT_THAT(Written(kJson, Vec(Strings{"\xff"})), IsInvalid("not UTF-8"));
}

TEST(Output, LeavesTheOldFileUntilCommit) {
  namespace fs = std::filesystem;
  const TempDir directory;
  const std::string path = directory / "file";
  WriteFile(path, "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, directory / "link");
  ASSERT_OK(Must(Output::Open(path))->Write("abandoned"));
  EXPECT_EQ(ReadFile(directory / "file"), "old");

  const auto output = Must(Output::Open(directory / "link"));
  ASSERT_OK(output->Write("new"));
  ASSERT_OK(output->Commit());
  EXPECT_EQ(ReadFile(directory / "file"), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(directory.path()), {}), 2);
}

}  // namespace
}  // namespace tensorops::cli
