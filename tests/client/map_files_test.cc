// Maps in the files that other tools write.

#include <zlib.h>

#include <bit>
#include <random>

#include "client/io/text.h"
#include "tests/client/files.h"

namespace tensorops::cli {
namespace {

using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

using Refusals = std::vector<std::pair<std::string, std::string>>;

const Tensor kIds = Vec<int64_t>({9007199254740993, 7});
const Tensor kVectors = Shaped<float>({2, 2}, {0.5, 2, -1, 3});

void ExpectEntries(const absl::StatusOr<Loaded>& loaded, const Tensor& keys, const Tensor& values) {
  ASSERT_OK(loaded.status());
  size_t row = 0;
  for (const MapEntries& batch : loaded->batches) {
    const size_t rows = CountRows(batch.keys);
    ASSERT_LE(row + rows, CountRows(keys));
    ASSERT_EQ(batch.keys, keys.Rows(row, rows));
    ASSERT_EQ(batch.values, values.Rows(row, rows));
    row += rows;
  }
  EXPECT_EQ(row, CountRows(keys));
}

void ExpectRefused(const Refusals& cases) {
  for (const auto& [file, message] : cases)
    EXPECT_THAT(Load(file), IsInvalid(message)) << Quoted(file);
}

MapSelection Columns(std::vector<std::string> keys, std::vector<std::string> values = {}) {
  return {{.columns = std::move(keys)}, {.columns = std::move(values)}};
}

absl::StatusOr<Loaded> LoadPair(std::string_view keys, std::string_view values,
                                const ReadOptions& options = {}) {
  Input key_input = Input::FromBytes("keys", keys);
  Input value_input = Input::FromBytes("values", values);
  Loaded loaded;
  RETURN_IF_ERROR(ReadMapPair(&key_input, &value_input, options, {{{.is_key = true}}, {}}, loaded));
  return loaded;
}

std::string Gzip(const std::string& bytes) {
  const TempDir directory;
  gzFile file = gzopen((directory / "file").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return ReadFile(directory / "file");
}

std::string Replaced(std::string bytes, std::string_view old_text, std::string_view new_text) {
  return bytes.replace(bytes.find(old_text), old_text.size(), new_text);
}

TEST(Batches, TheFirstFaultOfATableIsTheOneReported) {
  const auto with_faults = [](int bad_cell, int stray_quote) {
    std::string file = "id,v\n";
    for (int line = 2; line < 200'000; ++line) {
      file += fmt::format("{},{}\n", line,
                          line == bad_cell      ? "x"
                          : line == stray_quote ? "1\""
                                                : "0.5");
    }
    return file;
  };
  // These two lie in successive batches, which are converted and read at the same time.
  ExpectRefused({{with_faults(10, 100'000), "line 10, column 2"},
                 {with_faults(150'000, 100'000), "line 100000, column 2"}});
}

TEST(Cells, MayHoldAVector) {
  for (const std::string_view row :
       {"\"[0.5, 2]\"", "[0.5 2. ]", "0.5 2", "\"{0.5,2}\"", "\"0.5,2.0\"",
        "\"[ 5.e-01\n  2.e+00]\"", "\"c(0.5, 2)\"", "\"(0.5, 2.0)\"",
        "\"array([0.5, 2. ], dtype=float32)\"", "\"[np.float32(0.5), np.float32(2.0)]\""}) {
    SCOPED_TRACE(row);
    ExpectEntries(Load(fmt::format("id,v\n9007199254740993,{}\n7,[-1 3]\n", row)), kIds, kVectors);
  }
  ExpectEntries(Load("9007199254740993\t[0.5, 2]\n7\t[-1, 3]\n"), kIds, kVectors);
  ExpectEntries(Load("id,v\n1,\"[[1, 2], [3, 4]]\"\n"), Vec<int64_t>({1}),
                Shaped<int64_t>({1, 2, 2}, {1, 2, 3, 4}));
  ExpectRefused(
      {{"id,v\n1,[1 2]\n2,[3]\n", "line 3, column 2 (\"v\") is \"[3]\", but needs to be a vector"},
       {"id,v\n1,[1. 2. ... 8. 9.]\n", "elements that were not written"},
       {"id,name,v\n1,a,[1 2]\n", "--value-columns"}});
}

TEST(Cells, StayTextIfTheyMayBeText) {
  for (const std::string_view text : {"+44 20 7946 0958", "1 234 567", "[red]", "(12)", "NA"}) {
    ExpectEntries(Load(fmt::format("id,v\n1,{0}\n2,{0}\n3,EU\n", text)), Vec<int64_t>({1, 2, 3}),
                  Vec(Strings{text, text, "EU"}));
  }
  ExpectEntries(Load("id,v\n1,[1 2]\n", {}, {{}, {{.dtype = DType::kString}}}), Vec<int64_t>({1}),
                Vec(Strings{"[1 2]"}));
  const MapSpec spec = {{DType::kInt64}, {DType::kString}};
  const MapEntries entries = {kIds, Vec(Strings{"[1 2]", "a,1\nb"})};
  ExpectEntries(Load(Must(Exported(kCsv, {"m", spec, 1, 2}, {entries}))), entries.keys,
                entries.values);
  EXPECT_EQ(Must(Inline("1,NA,NA")), Vec(Strings{"1", "NA", "NA"}));
}

TEST(Tables, AreNotKeyedByRowNumbersUnasked) {
  for (const std::string table :
       {",id,x,y\n0,9007199254740993,0.5,2\n1,7,-1,3\n",
        ",x,id,y\n8,0.5,9007199254740993,2\n3,-1,7,3\n",
        ",Unnamed: 0,id,x,y\n0,0,9007199254740993,0.5,2\n1,1,7,-1,3\n",
        "\"\",\"id\",\"x\",\"y\"\n\"1\",9007199254740993,0.5,2\n\"2\",7,-1,3\n"}) {
    EXPECT_THAT(
        Load(table),
        IsInvalid("unnamed, like the index of row numbers that pandas adds; give --key-columns"));
    ExpectEntries(Load(table, {}, Columns({"id"})), kIds, kVectors);
  }
  ExpectEntries(Load(",0,1\n0,0.5,2.5\n"), Vec<int64_t>({0}), Shaped<float>({1, 2}, {0.5, 2.5}));
  ExpectEntries(Load(",a,b\n0,1,2\n", {}, Columns({"1"})), Vec<int64_t>({0}),
                Shaped<int64_t>({1, 2}, {1, 2}));
}

TEST(Tables, AreRefusedIfTheyCouldBeReadTwoWays) {
  ExpectRefused(
      {{"id,0\na,0.5\nb,2.5", "give --header or --no-header"},
       {"item_id,0\na,5\nb,2", "give --header or --no-header"},
       {"a\t1\n\"b\t2\nc\t3\nd\"\t4", "line 2 has a quote in column 1"},
       {"1,a\n2,\"b\n3,c\"\n", "--verbatim"},
       {"v,word\n[0.5 1.5],a\n", "column 1 has vectors"},
       {"clicks,id\n5,101\n2,7\n", R"(could be column 1 ("clicks") or column 2 ("id"))"},
       {"[PAD]\nthe\n  \n\n", "line 3, its last, has only spaces"},
       {"a;12\nb;3.400\n", R"(line 2, column 2 is "3.400", whose point could group)"},
       {"key:string,value:float32\n\"a\",1\nTotal,1\n", "line 3 looks like a row of totals"},
       {"[PAD] \nthe \n", "--input-format vocab"},
       {"the\t1\n the\t2\n", "line 2, column 1 has a space"},
       {"id,x\n1,0.5\n2,NA\n3,NA",
        R"(line 3, column 2 ("x") is "NA", which marks a missing value)"},
       {"id,x\n1,NULL\n2,\\N\n", "marks a missing value"},
       {"id,x\n1,TRUE\n2,NA\n", "marks a missing value"},
       {R"({"key": 7, "value": 1.5})", "--input-format jsonl"}});
  EXPECT_THAT(Load("# 0\na 1\nb 2", {.delimiter = ' '}), IsInvalid("line 1 starts with #"));
  EXPECT_THAT(LoadPair("0\n7\n8", "0\n0.5\n1.5"), IsInvalid("values starts with 0"));

  ExpectEntries(LoadPair("0\n7\n8", "0\n0.5\n1.5", {.has_header = true}), Vec<int64_t>({7, 8}),
                Vec<float>({0.5, 1.5}));
  ExpectEntries(LoadPair("6\n7", "0\n0.5"), Vec<int64_t>({6, 7}), Vec<float>({0, 0.5}));
  ExpectEntries(Load("# \t0\n\"b\t1\n c\t2\nd\"\t3", {.is_verbatim = true}),
                Vec(Strings{"# ", "\"b", " c", "d\""}), Vec<int64_t>({0, 1, 2, 3}));
  ExpectEntries(Load("\"b\t2\nd\"\t4", {.is_verbatim = false}), Vec(Strings{"b\t2\nd"}),
                Vec<int64_t>({4}));
  ExpectEntries(Load("k\tv\n a \t 0\nb\t1\n"), Vec(Strings{"a", "b"}), Vec<int64_t>({0, 1}));
  ExpectEntries(Load("a,0\nb,1\n"), Vec(Strings{"a", "b"}), Vec<int64_t>({0, 1}));
  ExpectEntries(Load("a;0.5\nb;3.400\n"), Vec(Strings{"a", "b"}), Vec<float>({0.5f, 3.4f}));
  ExpectEntries(Load("b;3.400\n", {}, {{}, {{.dtype = DType::kFloat}}}), Vec(Strings{"b"}),
                Vec<float>({3.4f}));
  ExpectEntries(Load("key:string,value:int64\n\"Total\",1\n"), Vec(Strings{"Total"}),
                Vec<int64_t>({1}));
  ExpectEntries(Load("token,id\na,0\nb,1\n"), Vec(Strings{"a", "b"}), Vec<int64_t>({0, 1}));
  ExpectEntries(Load("sku,shop_id\n5,0\n6,1\n"), Vec<int64_t>({5, 6}), Vec<int64_t>({0, 1}));
  ExpectEntries(Load("a\n \n", {&kVocabulary}), Vec(Strings{"a", " "}), Vec<int64_t>({0, 1}));
}

TEST(Spaces, ThatMayBelongToAStringAreNeverDroppedUnasked) {
  ExpectRefused({{"the,1\n the,2\n cat,3\n", "line 2, column 1 has a space beside \"the\""},
                 {" the,1\n cat,2\n", "--keep-spaces"},
                 {"the ,1\nthe,2\n", "line 1, column 1 has a space"},
                 {"the, 1\n the, 2\n", "line 2, column 1 has a space"},
                 {" the, 1\nthe, 2\n", "line 1, column 1 has a space"},
                 {"id,token\n1,the\n2, the\n", "line 3, column 2 has a space"},
                 {"id, token\n1, the\n2,  the\n", "line 3, column 2 has a space"},
                 {"the;1\n\tthe;2\n", "line 2, column 1 has a space"}});
  const std::string table = "the,1\n the,2\n\",\",3\n ,4\n";
  ExpectEntries(Load(table, {.keeps_spaces = true}), Vec(Strings{"the", " the", ",", " "}),
                Vec<int64_t>({1, 2, 3, 4}));
  ExpectEntries(Load("a,1\n b,2\n", {.is_verbatim = false}), Vec(Strings{"a", "b"}),
                Vec<int64_t>({1, 2}));
  ExpectEntries(Load("a,1\n\" a\",2\n"), Vec(Strings{"a", " a"}), Vec<int64_t>({1, 2}));
}

TEST(Spaces, ThatPadATableAreDropped) {
  for (const std::string_view table :
       {"id, name\n1, ox\n22, a cat\n", "id , name\n1 , ox\n22 , a cat \n",
        "id, name\n 1,    ox\n22, a cat\n", "id,name \n1 ,ox   \n22,a cat\n",
        "id,name\n1, \"ox\"\n22, a cat\n"}) {
    SCOPED_TRACE(table);
    ExpectEntries(Load(table), Vec<int64_t>({1, 22}), Vec(Strings{"ox", "a cat"}));
  }
}

// The quotes, line endings and blank lines before it must not hide a space, in any block or batch.
TEST(Spaces, AreFoundAtAnyLine) {
  std::mt19937 random(1);
  const Strings keys = {"plain", "\"a \"\"b\"\", c\"", " \" x \" ", "\"\"", "a b"};
  const Strings endings = {"\n", "\r\n", ",\n", " \n"};
  std::string table = "key,value\n";
  int64_t lines = 1;
  for (const size_t size : {size_t{100}, size_t{70'000}, 2 * kBatchBytes}) {
    for (; table.size() < size; ++lines) {
      table += fmt::format("{},{:040}{}", keys[random() % 5], lines, endings[random() % 4]);
      if (random() % 50 == 0) table += fmt::format("{:{}}\n", "", 1 + ++lines % 3);
    }
    const MapSelection numbers = {{}, {{.dtype = DType::kInt64}}};
    EXPECT_THAT(Load(table + " the,1\n", {}, numbers),
                IsInvalid(fmt::format("line {}, column 1 has a space", lines + 1)));
  }
}

TEST(Keys, MayBeWrittenAsSavetxtDoes) {
  ExpectEntries(LoadPair("1.010000000000000000e+02\n0.000000000000000000e+00\n", "1\n2\n"),
                Vec<int64_t>({101, 0}), Vec<int64_t>({1, 2}));
  for (const std::string key : {"1.23457E+11", "1.015e+02", "9.007199254740992000e+15"}) {
    EXPECT_THAT(Load(key + ",1\n"), IsInvalid("int64 cannot hold")) << key;
  }
}

TEST(WordVectors, GiveOneResultHoweverTheyWereSaved) {
  const std::string binary = Seed("word2vec/binary.bin");
  for (const std::string& file :
       {Seed("word2vec/text.vec"), binary, Replaced(binary, ", ", "\n, ") + "\n", Gzip(binary),
        std::string("\ufeff2 2 \r\ncafé 0.5 2 \r\n\r\n, -1 3 \r\n"),
        std::string("café 0.5 2\r, -1 3"), std::string("café   0.5  2\n,   -1  3\n")}) {
    SCOPED_TRACE(Quoted(file));
    ExpectEntries(Load(file), Vec(Strings{"café", ","}), kVectors);
  }
  EXPECT_EQ(Must(Load(binary)).summary.layout, "binary word2vec");
  for (size_t size = 4; size < binary.size(); ++size) {
    EXPECT_FALSE(Load(binary.substr(0, size), {&kWord2vec}).ok()) << size;
  }
}

TEST(WordVectors, KeepEachTokenAsItIs) {
  const Strings tokens = {"\"", "#", "nan", "1.5", ",", "007", ". . .", " ", "[PAD]", "a\"b,c"};
  std::string glove;
  std::string vocabulary = "[unused0]\n\n";
  for (const std::string_view token : tokens) {
    glove += fmt::format("{} 1 2\n", token);
    vocabulary += fmt::format("{}\r\n", token);
  }
  EXPECT_EQ(Must(Load(glove)).batches.at(0).keys, Vec(tokens));
  EXPECT_EQ(Must(Load("10 2\n" + glove)).batches.at(0).keys, Vec(tokens));
  const MapEntries numbered = Must(Load(vocabulary + "\n\n")).batches.at(0);
  EXPECT_EQ(numbered.keys.Rows(2, 10), Vec(tokens));
  EXPECT_EQ(numbered.values, Vec<int64_t>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}));
  ExpectEntries(Load("# 0\na 1\n"), Vec(Strings{"#", "a"}), Vec<int64_t>({0, 1}));
  ExpectEntries(Load("1 2\n7 0.5 2\n"), Vec(Strings{"7"}), kVectors.Rows(0, 1));
  ExpectEntries(Load("1 2\n7 0.5 2\n", {}, {{{.dtype = DType::kInt64}}, {}}), kIds.Rows(1, 1),
                kVectors.Rows(0, 1));
}

TEST(WordVectors, NameTheLineAndTheCause) {
  ExpectRefused({{"3 2\nthe 0.5 0.25\nof 0.5 0.25\n", "claims 3 entries, but it has 2"},
                 {"1 2\nthe 1 2\nof 1 2\n", "claims 1 entries, but it has more"},
                 {"99999999999 2\nthe 1 2\n", "cut short"},
                 {"1 99999999999\nthe 1 2\n", "claims a width"},
                 {"1 3\na 0.123 0.1234\n", "line 2 ends in 2 numbers"},
                 {"the 1 2\nof 1 2\nto 1 2 3\n", "line 3 ends in 3 numbers"},
                 {"the 1 2\nof 1 2\nto 1 x\n", "line 3, number 2 of 2 is \"x\""},
                 {"the 1 2\ncaf\xe9 1 2\n", "line 2's token is \"caf\\xe9\", which is not UTF-8"},
                 {"a\n\nb\n\nc\n", "line 4 is a second empty line"}});
}

TEST(WordVectors, KeepTheFirstEntryOfARepeatedToken) {
  const std::string text = "a 0.5 2\na 9 9\nb -1 3\na 8 8\n";
  const std::string row(Vec<float>({9, 9}).bytes());
  const std::string binary = fmt::format("4 2\na {}a {}b {}b {}", kVectors.Rows(0, 1).bytes(), row,
                                         kVectors.Rows(1, 1).bytes(), row);
  for (const std::string& file : {text, "4 2\n" + text, binary}) {
    ExpectEntries(Load(file), Vec(Strings{"a", "b"}), kVectors);
  }
}

std::string BinaryWord2vec(const Strings& tokens, size_t width, std::string_view row_ending,
                           std::mt19937& random) {
  std::normal_distribution<float> weight(0, 0.3f);
  std::string file = fmt::format("{} {}\n", tokens.size(), width);
  for (const std::string_view token : tokens) {
    file += fmt::format("{} ", token);
    for (size_t i = 0; i < width; ++i) AppendRaw(file, weight(random));
    file += row_ending;
  }
  return file;
}

TEST(WordVectors, InBinaryAreRefusedIfATokenHasASpace) {
  std::mt19937 random(1);
  for (const std::string_view token : {"new york", "a b", "the end", "a la carte", " the", "é é"}) {
    for (size_t trial = 0; trial < 60; ++trial) {
      Strings tokens = {"first", "second", "third"};
      tokens[trial % 3] = token;
      const std::string file = BinaryWord2vec(tokens, 8 + trial, trial % 2 ? "\n" : "", random);
      EXPECT_THAT(
          Load(file, {}, {{{.dtype = DType::kString}}, {}}),
          IsInvalid(fmt::format("entry {}'s token {} has a space", trial % 3 + 1, Quoted(token))));
    }
  }
}

TEST(WordVectors, InBinaryMayHaveRowsThatStartLikeText) {
  std::mt19937 random(1);
  std::vector<std::string> tokens;
  tokens.reserve(30'000);
  for (int i = 0; i < 30'000; ++i) tokens.push_back(fmt::format("w{}", i));
  const Strings views(tokens.begin(), tokens.end());
  EXPECT_EQ(Must(Load(BinaryWord2vec(views, 2, "", random))).batches.at(0).keys, Vec(views));
}

TEST(JsonLines, HoldARecordOnEachLine) {
  for (const std::string_view file :
       {"{\"key\": 9007199254740993, \"value\": [0.5, 2], \"note\": null}\r\n\r\n{\"value\": [-1, "
        "3], \"key\": 7}",
        "\ufeff{\"embedding\": [0.5, 2], \"item\": 9007199254740993}\n{\"embedding\": [-1, 3], "
        "\"item\": 7}\n",
        "{\"id\": 9007199254740993, \"x\": 0.5, \"y\": 2}\n{\"id\": 7, \"x\": -1, \"y\": 3}\n"}) {
    ExpectEntries(Load(file), kIds, kVectors);
    ExpectEntries(Load(file, {}, {}, "part.json"), kIds, kVectors);
  }
  ExpectEntries(Load(R"({"key": 7, "value": 1.5})", {}, {}, "a.jsonl"), Vec<int64_t>({7}),
                Vec<float>({1.5}));
  ExpectEntries(Load(R"({"key": 7, "value": 8})", {&kJson}), Vec(Strings{"key", "value"}),
                Vec<int64_t>({7, 8}));
  EXPECT_EQ(Must(Read("[0.5, 2]\n[-1, 3]\n")), kVectors);
  ExpectRefused(
      {{"{\"id\": 1, \"v\": 2}\n\n{\"id\": 2, \"v\": }", "line 3: parse error at column 16"},
       {"{\"id\": 1, \"v\": 2}\n{\"id\": 2, \"v\": null}", "line 2's value: the value is null"},
       {"{\"a\": 1, \"b\": 2}\n{\"a\": 1, \"b\": 2}", "--key-columns"}});
}

TEST(Archives, GiveTheirArraysByName) {
  ExpectEntries(Load(Seed("npz/stored.npz")), kIds, kVectors);
  ExpectEntries(Load(Seed("npz/deflated.npz")), Vec(Strings{"café", "#"}), kVectors);
  ExpectEntries(Load(Seed("safetensors/map.safetensors")), kIds, kVectors);
  ExpectEntries(Load(Must(Written(kNpy, kVectors))), Vec<int64_t>({0, 1}), kVectors);
  const std::string model = Seed("safetensors/model.safetensors");
  ExpectEntries(Load(model, {}, Columns({}, {"embed.weight"})), Vec<int64_t>({0, 1}),
                Must(Convert(kVectors, DType::kBfloat16)));
  EXPECT_THAT(
      Load(model),
      IsInvalid(
          R"(give --value-columns to say which array; it has "embed.weight" (bfloat16[2,2]))"));

  const std::string unnamed = Seed("npz/unnamed.npz");
  EXPECT_THAT(Load(unnamed, {}, Columns({}, {"vectors"})),
              IsInvalid("\"labels\" or the row numbers"));
  ExpectEntries(Load(unnamed, {}, Columns({"labels"})), kIds, kVectors);
  EXPECT_THAT(Load(Seed("npz/objects.npz")), IsInvalid("pickled"));
}

TEST(Archives, MayBeShardedOverAFolder) {
  const TempDir folder;
  const std::string index = folder / "model.safetensors.index.json";
  const auto load = [](const std::string& path, const std::string& tensor) {
    return LoadInput(Must(Input::Open(path)), {}, Columns({}, {tensor}));
  };
  WriteFile(folder / "1.safetensors", Seed("safetensors/model.safetensors"));
  WriteFile(folder / "2.safetensors", Must(Written(kSafetensors, kVectors)));
  ExpectEntries(load(folder.path(), "values"), Vec<int64_t>({0, 1}), kVectors);

  WriteFile(index, R"({"metadata": {}, "weight_map": {"embed.weight": "1.safetensors",
      "values": "2.safetensors", "moved": "2.safetensors", "absent": "3.safetensors"}})");
  for (const std::string& path : {std::string(folder.path()), index}) {
    ExpectEntries(load(path, "values"), Vec<int64_t>({0, 1}), kVectors);
    ExpectEntries(load(path, "embed.weight"), Vec<int64_t>({0, 1}),
                  Must(Convert(kVectors, DType::kBfloat16)));
    EXPECT_THAT(load(path, "typo"), IsInvalid("\"embed.weight\" (bfloat16[2,2])"));
    EXPECT_THAT(load(path, "moved"), IsInvalid("2.safetensors, which lacks it"));
    EXPECT_THAT(load(path, "absent"), IsInvalid("3.safetensors: No such file"));
  }
  WriteFile(index, R"({"weight_map": {"values": "../2.safetensors"}})");
  EXPECT_THAT(load(index, "values"), IsInvalid("a file beside the index"));
}

TEST(Archives, AreRefusedIfCutOrDamaged) {
  const std::string tensors = Seed("safetensors/map.safetensors");
  const std::string stored = Seed("npz/stored.npz");
  for (const std::string& whole : {tensors, stored, Gzip("1,2\n")}) {
    for (size_t size = 9; size < whole.size(); ++size)
      EXPECT_FALSE(Load(whole.substr(0, size)).ok()) << size;
  }
  ExpectRefused({{Replaced(tensors, "[2,2]", "[9,2]"), "needs 72 bytes"},
                 {Replaced(tensors, "[16,32]", "[12,28]"), "overlap"},
                 {Replaced(tensors, "F32", "F4 "), "the dtype \"F4 \""},
                 {tensors + "x", "more bytes"},
                 {"\xff\xff\xff\x7f" + tensors.substr(4), "claims 2147483647 bytes"},
                 {Replaced(stored, kVectors.bytes(), std::string(16, '\0')), "CRC"},
                 {Gzip(stored), "not a pipe or gzip"}});
}

TEST(Gzip, WrapsAnyTextButNoBomb) {
  ExpectEntries(Load(Gzip("id,x,y\n9007199254740993,0.") + Gzip("5,2\n7,-1,3\n")), kIds, kVectors);
  const std::string zeros(100'000, '\0');
  ExpectEntries(Load(Gzip("9007199254740993,0.5,2\n") + zeros + Gzip("7,-1,3\n") + zeros), kIds,
                kVectors);
  EXPECT_THAT(Load(Gzip("1,2\n") + zeros + "junk"), IsInvalid("gzip stream is damaged"));
  EXPECT_THAT(Load(Gzip("1,2\n") + "junk"), IsInvalid("gzip stream is damaged"));
  const std::string megabyte = Gzip(std::string(kMiB, '\n'));
  std::string bomb;
  for (int i = 0; i < 1000; ++i) bomb += megabyte;
  EXPECT_THAT(Load(bomb, {&kJson}), IsInvalid("compression bomb"));
}

TEST(OtherFormats, AreNamed) {
  ExpectRefused({{"\x80\x04\x95\x01", "a Python pickle"},
                 {"\x89HDF\r\n\x1a\n", "HDF5"},
                 {std::string("ARROW1\0\0"sv), "Arrow IPC"},
                 {"\x28\xb5\x2f\xfd\x04", "zstd"},
                 {Gzip(std::string(257, '\0') + "ustar"), "a tar archive"},
                 {"version https://git-lfs.example/spec/v1\noid 1\n", "Git LFS pointer"}});
  EXPECT_EQ(Must(Load("ORC,1\nBZh,2\n")).batches.at(0).keys, Vec(Strings{"ORC", "BZh"}));
}

// Enough rows for several batches, with tokens and floats of every length and byte.
TEST(Formats, AgreeAcrossBatches) {
  constexpr int64_t kRows = 9000;
  constexpr int64_t kWidth = 32;
  std::mt19937 random(1);
  std::vector<std::string> tokens;
  std::vector<float> floats;
  std::string text;
  std::string binary;
  for (int64_t row = 0; row < kRows; ++row) {
    tokens.push_back(fmt::format("{}{}", std::string(random() % 20, "\"#w"[row % 3]), row));
    text += tokens.back();
    binary += tokens.back() + " ";
    for (int64_t i = 0; i < kWidth; ++i) {
      floats.push_back(std::bit_cast<float>(static_cast<uint32_t>(random() & 0xbfffffff)));
      text += fmt::format(" {}", floats.back());
      AppendRaw(binary, floats.back());
    }
    text += '\n';
  }
  const Tensor keys = Vec(Strings(tokens.begin(), tokens.end()));
  const Tensor values = Shaped({kRows, kWidth}, floats);
  const std::string header = fmt::format("{} {}\n", kRows, kWidth);
  for (const std::string& file : {text, header + text, header + binary, Gzip(header + binary)}) {
    ExpectEntries(Load(file), keys, values);
  }

  std::string by_column = Replaced(Must(Written(kNpy, values)).substr(0, 128), "False", "True ");
  for (int64_t i = 0; i < kRows * kWidth; ++i)
    AppendRaw(by_column, floats[i % kRows * kWidth + i / kRows]);
  EXPECT_EQ(Must(Read(by_column)), values);
  EXPECT_EQ(Must(Read(Gzip(by_column))), values);
}

}  // namespace
}  // namespace tensorops::cli
