// The library's pooled lookups and pipelines, against the real server.

#include <absl/strings/str_replace.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <limits>

#include "core/tensor/convert.h"
#include "tests/client/ranker_pipeline.h"
#include "tests/server/test_server.h"
#include "tests/support/matchers.h"

namespace tensorops {
namespace {

using testing::ElementsAre;
using testing::Pair;

constexpr int64_t kLargeId = (int64_t{1} << 53) + 1;

template <typename To, typename From>
absl::StatusOr<Tensor> ConvertOne(From value) {
  return ConvertNumbers(Tensor::Scalar(value), DTypeOf<To>());
}

TEST(ConversionTest, KeepsValuesAndRoundsOnlyFloats) {
  EXPECT_EQ(Must(ConvertOne<uint64_t>(kLargeId)), Tensor::Scalar<uint64_t>(kLargeId));
  EXPECT_EQ(Must(ConvertOne<int8_t>(-128.0)), Tensor::Scalar<int8_t>(-128));
  EXPECT_EQ(Must(ConvertOne<int64_t>(16777215.f)), Tensor::Scalar<int64_t>(16777215));
  EXPECT_EQ(Must(ConvertOne<float>(INT64_MIN)), Tensor::Scalar(-0x1p63f));
  EXPECT_EQ(Must(ConvertOne<float>(0.1)), Tensor::Scalar(0.1f));
  EXPECT_EQ(Must(ConvertOne<Half>(2048)), Tensor::Scalar(Half{0x6800}));
  EXPECT_EQ(Must(ConvertOne<float>(Bfloat16{0xff80})), Tensor::Scalar(-INFINITY));
}

TEST(ConversionTest, RefusesWhatWouldChangeAnId) {
  const auto does_not_fit = IsInvalid("cannot hold");
  EXPECT_THAT(ConvertOne<int32_t>(int64_t{1} << 31), does_not_fit);
  EXPECT_THAT(ConvertOne<uint64_t>(-1), does_not_fit);
  EXPECT_THAT(ConvertOne<int64_t>(UINT64_MAX), does_not_fit);
  EXPECT_THAT(ConvertOne<float>(16777217), does_not_fit);
  EXPECT_THAT(ConvertOne<double>(kLargeId), does_not_fit);
  EXPECT_THAT(ConvertOne<double>(INT64_MAX), does_not_fit);
  EXPECT_THAT(ConvertOne<Half>(100'000), does_not_fit);
  EXPECT_THAT(ConvertOne<uint8_t>(256.0), does_not_fit);
  EXPECT_THAT(ConvertOne<int64_t>(0.5), does_not_fit);
  EXPECT_THAT(ConvertOne<int64_t>(NAN), does_not_fit);
  EXPECT_THAT(ConvertOne<float>(1e300), does_not_fit);
  EXPECT_THAT(ConvertOne<int64_t>(16777216.f), IsInvalid("may already have rounded"));
  EXPECT_THAT(ConvertOne<int64_t>(0x1p53), IsInvalid("may already have rounded"));
  EXPECT_THAT(ConvertOne<int64_t>(std::string_view("7")), IsInvalid("does not convert"));
}

TEST(PipelineTextTest, ReadsBackWhatItWrites) {
  const PipelineSpec pipeline =
      Must(PipelineSpec::Parse(kRankerPipeline, PipelineSpec::Format::kText));
  EXPECT_THAT(pipeline.inputs(), ElementsAre(Pair("ids", TensorSpec{DType::kInt64, {-1, 2}}),
                                             Pair("price", TensorSpec{DType::kFloat, {-1}})));
  EXPECT_THAT(pipeline.output_names(), ElementsAre("bucket", "pooled"));
  for (const PipelineSpec::Format format :
       {PipelineSpec::Format::kJson, PipelineSpec::Format::kText}) {
    const PipelineSpec copy = Must(PipelineSpec::Parse(Must(pipeline.ToText(format)), format));
    EXPECT_EQ(Must(copy.ToText(PipelineSpec::Format::kText)),
              Must(pipeline.ToText(PipelineSpec::Format::kText)));
  }
  EXPECT_THAT(PipelineSpec::Parse(R"({"inputs": {"x": {}}})", PipelineSpec::Format::kJson),
              IsInvalid("inputs[\"x\"].dtype"));
}

class PipelineClientTest : public testing::Test {
 protected:
  PipelineClientTest() {
    EXPECT_OK(
        client_.BatchInsert("items", Vec<int64_t>({1, 3, kLargeId}), Vec<float>({1, 10, 100})));
  }

  std::string WriteRanker(const std::string& text) const {
    WriteFile(directory_ / "ranker.txtpb", text);
    return directory_.path();
  }

  void ReloadWithPrice(DType dtype) const {
    WriteRanker(
        absl::StrReplaceAll(kRankerPipeline, {{"DT_FLOAT", std::string(DTypeName(dtype))}}));
    server_.Signal(SIGHUP);
    // Another client, since a listing teaches one the dtypes.
    const Client watcher = server_.Connect();
    ASSERT_TRUE(Eventually([&] {
      return Must(watcher.ListPipelines()).at(0).pipeline.inputs().at("price").dtype == dtype;
    }));
  }

  template <typename T>
  absl::StatusOr<Tensor> BucketOf(T price) const {
    ASSIGN_OR_RETURN(const PipelineResult result,
                     client_.RunPipeline("ranker", {{"price", Vec<T>({price})}, {"ids", ids_}}));
    return result.outputs.at("bucket");
  }

  const TempDir directory_;
  const TestServer server_{{"--pipelines", WriteRanker(kRankerPipeline)}};
  const Client client_ = server_.Connect();
  const MapInfo items_ =
      Must(client_.EmptyTensorMap("items", MapSpec{{DType::kInt64}, {DType::kFloat}}));
  const Tensor ids_ = Shaped<int64_t>({2, 2}, {1, 3, kLargeId, 1});
};

TEST_F(PipelineClientTest, LoadsChangesAndDeletesATable) {
  const TableSchema schema = {"id", DType::kInt64, {{"price", {DType::kFloat}}}};
  TableStream load = Must(client_.LoadTable({"shop", schema}));
  ASSERT_OK(load.Write({Vec<int32_t>({1, 2}), {{"price", Vec<double>({1.5, 2.5})}}}));
  EXPECT_THAT(Must(client_.ListTables()), testing::IsEmpty());
  EXPECT_EQ(Must(load.Commit()).schema, schema);

  const TableRows rows = {Vec<int64_t>({kLargeId}), {{"price", Vec<float>({9})}}};
  ASSERT_OK(
      client_.ApplyChanges({{.map_name = "shop", .erase_keys = Vec<int64_t>({1}), .rows = rows}}));
  const PipelineSpec prices = Must(PipelineSpec::Parse(R"({
      "inputs": {"id": {"dtype": "DT_INT64", "shape": [-1]},
                 "price": {"dtype": "DT_FLOAT", "shape": [-1]}},
      "stored": {"price": {"table": "shop", "column": "price", "key": "id"}},
      "outputs": {"price": {"reference": "price"}}})",
                                                       PipelineSpec::Format::kJson));
  const auto price_of = [&](const Tensor& ids) {
    return client_.RunPipeline(prices, {{"id", ids}});
  };
  EXPECT_EQ(Must(price_of(Vec<int64_t>({kLargeId, 2}))).outputs.at("price"), Vec<float>({9, 2.5}));
  EXPECT_EQ(ReasonOf(price_of(Vec<int64_t>({1})).status()), Reason::kKeyAbsent);

  ASSERT_OK(client_.DeleteTable("shop"));
  EXPECT_THAT(Must(client_.ListTables()), testing::IsEmpty());
}

TEST_F(PipelineClientTest, PoolsLookups) {
  EXPECT_EQ(Must(client_.BatchLookup("items", ids_, {.pooling = Pooling{}})).values,
            Vec<float>({11, 101}));
  const Pooling ragged = {Combiner::kMean, Vec<int32_t>({0, 3, 3, 4}), Tensor::Scalar<int64_t>(0)};
  const LookupResult result =
      Must(client_.async()
               .BatchLookup("items", Vec<int64_t>({1, 0, 3, 99}), {Tensor::Scalar(7.f), ragged})
               .Get());
  EXPECT_EQ(result.values, Vec<float>({5.5, 0, 7}));
  EXPECT_EQ(result.found, Tensor::Vector({true, false, true, false}));
}

TEST_F(PipelineClientTest, WeighsKeysAndTakesADefaultForEach) {
  const Tensor keys = Vec<int64_t>({3, 98, 99});
  const auto pooled = [&](const Pooling& pooling) {
    return client_.BatchLookup("items", keys, {Vec<float>({0, 20, 30}), pooling});
  };
  const Tensor weights = Vec<float>({2, 1, 2});
  EXPECT_EQ(Must(pooled({.combiner = Combiner::kSqrtn, .weights = weights})).values,
            Tensor::Scalar(100.f / 3));
  EXPECT_EQ(Must(pooled({Combiner::kMax})).values, Tensor::Scalar(30.f));
  EXPECT_THAT(pooled({.combiner = Combiner::kSqrtn, .arithmetic = Arithmetic::kPyTorch}),
              IsInvalid("no combiner sqrtn"));
}

TEST_F(PipelineClientTest, MovesEncodedRowsUnchanged) {
  const MapSpec spec = {{DType::kInt64}, {DType::kFloat, {2}}};
  const MapOptions options = {RowEncoding::kHalf};
  const MapEntries rows = {Vec<int64_t>({7}), Shaped<float>({1, 2}, {1, -2})};
  EXPECT_EQ(Must(client_.EmptyTensorMap("half", spec, options)).options, options);
  ASSERT_OK(client_.BatchInsert("half", rows.keys, rows.values));

  ExportStream source = Must(client_.ExportMap("half", {.encoded = true}));
  EXPECT_THAT(Must(client_.ExportMap("half", {.encoded = true})).Next(),
              Fails(Code::kFailedPrecondition, "use NextTransferred"));
  const TransferredEntries stored = Must(source.NextTransferred()).value();
  EXPECT_EQ(stored.values, Shaped<uint8_t>({1, 4}, {0, 0x3c, 0, 0xc0}));
  EXPECT_FALSE(Must(source.NextTransferred()));
  ImportStream copy =
      Must(client_.ImportMap({.map_name = "copy", .spec = spec, .options = options}));
  ASSERT_OK(copy.WriteTransferred(stored));
  ASSERT_OK(copy.Commit());

  EXPECT_EQ(Must(Must(client_.ExportMap("copy")).Next()).value().values, rows.values);
  EXPECT_FALSE(
      Must(Must(client_.ExportMap("items", {.encoded = true})).NextTransferred())->is_encoded);
}

TEST_F(PipelineClientTest, PublishesPinsAndDeletesVersions) {
  // The versions differ in the dtype of an input, which the client must learn for each.
  const auto ranker = [](const std::string& price) {
    const std::string text = absl::StrReplaceAll(kRankerPipeline, {{"DT_FLOAT", price}});
    return Must(PipelineSpec::Parse(text + R"(external_names { key: "price" value: "price-usd" })",
                                    PipelineSpec::Format::kText));
  };
  const ByName<Tensor> inputs = {{"price-usd", Vec<double>({0.1})}, {"ids", ids_}};
  const auto giving = [&](int32_t bucket) {
    return std::vector<PipelineCheck>{{inputs, {{"bucket", Vec<int32_t>({bucket})}}}};
  };
  EXPECT_THAT(client_.PublishPipeline("p", ranker("DT_FLOAT"), {.checks = giving(0)}),
              Fails(Reason::kCheckFailed, "bucket"));
  EXPECT_EQ(Must(client_.PublishPipeline("p", ranker("DT_FLOAT"), {.checks = giving(1)})), 1);
  EXPECT_EQ(Must(client_.async()
                     .PublishPipeline("p", ranker("DT_DOUBLE"), {.version = 5, .activate = false})
                     .Get()),
            5);

  const auto answer = [&](int64_t version) {
    const VersionedResult result = Must(client_.RunPipelineVersion("p", version, inputs));
    return std::pair(result.version, result.outputs.at("bucket").values<int32_t>()[0]);
  };
  EXPECT_THAT(answer(0), Pair(1, 1));
  EXPECT_THAT(answer(5), Pair(5, 0));
  EXPECT_THAT(client_.ActivatePipeline("p", 5, 4), Fails(Code::kAborted, ""));
  EXPECT_OK(client_.ActivatePipeline("p", 5, 1));
  EXPECT_THAT(answer(0), Pair(5, 0));
  EXPECT_THAT(answer(1), Pair(1, 1));

  const VersionedPipeline first = Must(client_.ListPipelineVersions("p", 1)).at(0);
  EXPECT_EQ(first.version, 1);
  EXPECT_EQ(first.active_version, 5);
  EXPECT_THAT(first.versions, ElementsAre(1, 5));
  EXPECT_THAT(first.maps, ElementsAre(Pair("items", items_.map_id)));
  EXPECT_OK(client_.DeletePipelineVersion("p", 1));
  EXPECT_THAT(client_.RunPipelineVersion("p", 1, inputs), Fails(Code::kNotFound, ""));
  EXPECT_OK(client_.DeletePipeline("p"));
  EXPECT_THAT(Must(client_.ListPipelines("p")), testing::IsEmpty());
}

TEST_F(PipelineClientTest, AppliesChangesAndReportsTheirPosition) {
  const uint64_t id = Must(LoadTable(client_, "a", 3, 2, 1)).map_id;
  EXPECT_OK(LoadTable(client_, "b", 3, 2, 1));
  const std::vector<MapChange> changes = {{.map_name = "a",
                                           .expected_map_id = id,
                                           .erase_keys = KeyRange(0, 2),
                                           .inserts = Filled(1, 1, 2, 5)},
                                          {.map_name = "b"}};
  EXPECT_THAT(client_.ApplyChanges(changes, {7, 6}), Fails(Reason::kPositionMismatch, ""));
  EXPECT_THAT(client_.ApplyChanges({{"a", id ^ 1}}), Fails(Reason::kMapIdMismatch, ""));
  EXPECT_OK(client_.async().ApplyChanges(changes, {7, 0}).Get());
  // An expected position of zero is a condition too.
  EXPECT_THAT(client_.ApplyChanges(changes, {8, 0}), Fails(Reason::kPositionMismatch, ""));

  const PositionedResult rows = Must(
      client_.BatchLookupWithPosition("a", KeyRange(0, 3), {.default_value = Tensor::Scalar(0.f)}));
  EXPECT_EQ(rows.values, Shaped({3, 2}, std::vector<float>{0, 0, 5, 5, 1, 1}));
  EXPECT_EQ(rows.position, 7);
  const PipelineSpec reader = Must(PipelineSpec::Parse(
      "inputs { key: 'id' value { dtype: DT_INT64 shape: [-1] } }"
      "steps { name: 'b' bind { key: 'keys' value: 'id' } batch_lookup { map_name: 'b' } }"
      "outputs { key: 'rows' value { reference: 'b.values' } }",
      PipelineSpec::Format::kText));
  EXPECT_OK(client_.PublishPipeline("reader", reader));
  EXPECT_THAT(Must(client_.RunPipelineVersion("reader", 0, {{"id", KeyRange(0, 1)}})).positions,
              ElementsAre(Pair("b", 7)));
}

TEST_F(PipelineClientTest, HasAHelperForEachPreprocessingOp) {
  const Tensor ids = Vec<int32_t>({1, 2});
  const Tensor four = Tensor::Scalar(4.f);
  const Tensor one = Tensor::Scalar(1.f);
  const Tensor letters = Vec<std::string_view>({"A", "B"});
  EXPECT_EQ(Must(client_.Hash(letters, {.num_bins = 1000, .salt = {{133, 137}}})),
            Vec<int64_t>({24, 70}));
  EXPECT_EQ(
      Must(client_.Hash(ids, {.num_bins = 9, .mask_value = Tensor::Scalar(1), .modulo = true})),
      Vec<int64_t>({0, 3}));
  EXPECT_EQ(Must(client_.Cross({Tensor::Scalar(1), Tensor::Scalar(2)}, 1000)),
            Tensor::Scalar<int64_t>(357));
  EXPECT_EQ(Must(client_.Normalize(ids, one, four)), Vec<float>({0, 0.5}));
  EXPECT_EQ(Must(client_.Rescale(ids, four, one)), Vec<float>({5, 9}));
  EXPECT_EQ(Must(client_.Encode(ids, 3, EncodeMode::kMultiHot)), Vec<float>({0, 1, 1}));
  EXPECT_EQ(Must(client_.Tokenize(Vec<std::string_view>({"A b!"}), {.lower = true,
                                                                    .strip_punctuation = true,
                                                                    .split = TextSplit::kWhitespace,
                                                                    .ngrams = {2, 1},
                                                                    .length = 2})),
            Shaped<std::string_view>({1, 2}, {"a b", "a"}));
  EXPECT_EQ(Must(client_.Concat({ids, ids}, true)), Shaped<int32_t>({2, 2}, {1, 1, 2, 2}));
  EXPECT_EQ(Must(client_.async().Cast(ids, DType::kUint8).Get()), Vec<uint8_t>({1, 2}));
}

TEST_F(PipelineClientTest, ChecksPreprocessingStepsBeforeTheyRun) {
  const auto run = [&](const std::string& step) {
    const std::string text = R"(inputs { key: "x" value { dtype: DT_INT64 shape: [-1] } }
                                outputs { key: "y" value { reference: "s.output" } }
                                steps { name: "s" )" +
                             step + "}";
    const Tensor salt = Vec<int64_t>({133, 137});
    return client_.RunPipeline(Must(PipelineSpec::Parse(text, PipelineSpec::Format::kText)),
                               {{"x", salt}});
  };
  EXPECT_EQ(Must(run(R"(bind { key: "salt" value: "x" }
                        hash { num_bins: 1000 input { dtype: DT_STRING string_val: "A" } })"))
                .outputs.at("y"),
            Tensor::Scalar<int64_t>(24));
  const std::string input = R"(bind { key: "input" value: "x" } )";
  EXPECT_THAT(run(input + "hash { num_bins: 9 salt: 1 }"), IsInvalid("salt needs 2 elements"));
  EXPECT_THAT(run(input + "cross { num_bins: 9 }"), IsInvalid("2 or more tensors"));
  EXPECT_THAT(run(input + "normalize {}"), IsInvalid("mean is neither bound nor given"));
  EXPECT_THAT(run(input + "encode { num_tokens: 2 mode: 9 }"), IsInvalid("mode is 9"));
  EXPECT_THAT(run(input + "cast {}"), IsInvalid("dtype"));
}

TEST_F(PipelineClientTest, RunsAnOpByName) {
  const OpResult pooled = Must(
      client_.RunOp("batch_lookup", {{"map_name", "items"}, {"keys", ids_}, {"combiner", "sum"}}));
  EXPECT_EQ(pooled.tensors.at("values"), Vec<float>({11, 101}));
  EXPECT_EQ(pooled.tensors.at("map_id"), Tensor::Scalar(items_.map_id));

  const std::vector columns = {Vec<int32_t>({2}), Vec<double>({0, 2})};
  EXPECT_THAT(Must(client_.async()
                       .RunOp("bucketize", {{"input", ids_}, {"column_boundaries", columns}})
                       .Get())
                  .tensors,
              ElementsAre(Pair("output", Shaped<int32_t>({2, 2}, {0, 2, 1, 1}))));
}

TEST_F(PipelineClientTest, LearnsDTypesFromAListing) {
  EXPECT_OK(client_.ListPipelines());
  EXPECT_OK(BucketOf(1.0));
  EXPECT_TRUE(server_.HasCounted("RunPipeline", "OK", 1));
  EXPECT_TRUE(server_.HasCounted("ListPipelines", "OK", 1));
}

TEST_F(PipelineClientTest, RunsNamedAndInlinePipelinesOnConvertedInputs) {
  const std::vector<PipelineInfo> listed = Must(client_.async().ListPipelines().Get());
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].name, "ranker");
  // As a double, 0.1 would fall below the boundary 0.1f.
  const ByName<Tensor> inputs = {{"price", Vec<double>({0.1, 50})},
                                 {"ids", Shaped<uint64_t>({2, 2}, {1, 3, kLargeId, 1})}};
  for (const absl::StatusOr<PipelineResult>& result :
       {client_.RunPipeline("ranker", inputs), client_.RunPipeline(listed[0].pipeline, inputs),
        server_.Connect().async().RunPipeline("ranker", inputs).Get(),
        client_.async().RunPipeline(listed[0].pipeline, inputs).Get()}) {
    ASSERT_OK(result);
    EXPECT_THAT(result->outputs, ElementsAre(Pair("bucket", Vec<int32_t>({1, 2})),
                                             Pair("pooled", Vec<float>({11, 101}))));
    EXPECT_THAT(result->map_ids, ElementsAre(Pair("items", items_.map_id)));
  }
}

TEST_F(PipelineClientTest, GivesThePipelinesHeadDigest) {
  const ByName<Tensor> inputs = {{"price", Vec<float>({1})}, {"ids", ids_}};
  EXPECT_EQ(Must(client_.RunPipeline("ranker", inputs)).head_digest, "");

  const PipelineSpec pipeline = Must(PipelineSpec::Parse(
      std::string(kRankerPipeline) + "head_digest: 'sha256:01'", PipelineSpec::Format::kText));
  const int64_t version = Must(client_.PublishPipeline("published", pipeline));
  EXPECT_EQ(Must(client_.RunPipeline(pipeline, inputs)).head_digest, "sha256:01");
  EXPECT_EQ(Must(client_.RunPipeline("published", inputs)).head_digest, "sha256:01");
  EXPECT_EQ(Must(client_.RunPipelineVersion("published", version, inputs)).head_digest,
            "sha256:01");
}

bool LiesInSharedMemory(const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.bytes().data());
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    size_t dash = 0;
    if (std::stoull(line, &dash, 16) <= address &&
        address < std::stoull(line.substr(dash + 1), nullptr, 16)) {
      return line.find("/dev/shm/") != line.npos;
    }
  }
  return false;
}

class SharedMemoryClientTest : public testing::Test {
 protected:
  // The numbers come back as int64, and the word as it is.
  absl::StatusOr<Tensor> Echo(const Tensor& numbers) const {
    const Tensor word = Tensor::Scalar<std::string_view>("w");
    ASSIGN_OR_RETURN(const PipelineResult result,
                     client_.async().RunPipeline("echo", {{"x", numbers}, {"word", word}}).Get());
    EXPECT_EQ(result.outputs.at("word"), word);
    return result.outputs.at("y");
  }

  std::vector<std::string> Flags(const std::string& listen) const {
    WriteFile(directory_ / "echo.txtpb", R"(
        inputs { key: "x" value { dtype: DT_INT32 shape: [-1] } }
        inputs { key: "word" value { dtype: DT_STRING } }
        steps { name: "s" bind { key: "input" value: "x" } cast { dtype: DT_INT64 } }
        outputs { key: "y" value { reference: "s.output" } }
        outputs { key: "word" value { reference: "word" } })");
    return {"--pipelines", directory_.path(), "--shared-memory-prefix",
            prefix_,       "--listen",        listen};
  }

  const TempDir directory_;
  const std::string prefix_ = fmt::format("/tensorops-client-test-{}", getpid());
  std::optional<ServerProcess> server_{Flags("127.0.0.1:0")};
  const Client client_ =
      Must(Client::Create({.addresses = {server_->address()}, .shared_memory = prefix_}));
};

TEST_F(SharedMemoryClientTest, NeverOverwritesAResultThatIsHeld) {
  // As int64, the first call's input is refused, and then sent again.
  std::vector<Tensor> held;
  held.reserve(40);
  for (int64_t i = 0; i < 40; ++i) held.push_back(Must(Echo(Vec<int64_t>({i}))));
  for (int64_t i = 0; i < 40; ++i) EXPECT_EQ(held[i], Vec<int64_t>({i}));
  EXPECT_EQ(std::count_if(held.begin(), held.end(), LiesInSharedMemory), 32);
  held.clear();
  EXPECT_TRUE(LiesInSharedMemory(Must(Echo(Vec<int32_t>({1})))));
  for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
    EXPECT_THAT(file.path().string(), testing::Not(testing::HasSubstr(prefix_ + "-")));
  }
}

TEST_F(SharedMemoryClientTest, MakesRoomForLargerOutputsAndOutlivesTheServer) {
  const Tensor numbers = Vec(std::vector<int32_t>(30'000, 7));
  const auto is_shared = [&] {
    const Tensor result = Must(Echo(numbers));
    EXPECT_EQ(result, Vec(std::vector<int64_t>(30'000, 7)));
    return LiesInSharedMemory(result);
  };
  EXPECT_FALSE(is_shared());
  EXPECT_TRUE(is_shared());
  const std::string address = server_->address();
  server_.emplace(Flags(address));
  ASSERT_TRUE(Eventually([&] { return client_.IsServing().value_or(false); }));
  EXPECT_FALSE(is_shared());
  EXPECT_TRUE(is_shared());
}

TEST_F(SharedMemoryClientTest, NamesAMistakenPrefix) {
  EXPECT_THAT(Client::Create({.shared_memory = "rank"}), IsInvalid("such as /rank"));
  EXPECT_THAT(
      Client::Create({.addresses = {"127.0.0.1:1", "127.0.0.1:2"}, .shared_memory = "/rank"}),
      IsInvalid("one address"));
  const Client other = Must(Client::Create(
      {.addresses = {server_->address()}, .shared_memory = "/other" + prefix_.substr(1)}));
  EXPECT_THAT(std::string(other.RunPipeline("echo", {}).status().message()),
              testing::HasSubstr("prefix"));
}

TEST_F(PipelineClientTest, NamesAnInputThatDoesNotConvert) {
  const PipelineSpec pipeline =
      Must(PipelineSpec::Parse(kRankerPipeline, PipelineSpec::Format::kText));
  const ByName<Tensor> inputs = {{"price", Vec<float>({1})},
                                 {"ids", Shaped<uint64_t>({1, 2}, {1, UINT64_MAX})}};
  const auto names_it = IsInvalid("input \"ids\": element 1 is 18446744073709551615");
  EXPECT_THAT(client_.RunPipeline(pipeline, inputs), names_it);
  EXPECT_THAT(client_.async().RunPipeline(pipeline, inputs).Get(), names_it);
  // Before the client knows the dtypes, and after.
  EXPECT_THAT(client_.RunPipeline("ranker", inputs), names_it);
  EXPECT_THAT(client_.async().RunPipeline("ranker", inputs).Get(), names_it);
}

TEST_F(PipelineClientTest, ListsPipelinesOnlyToLearnDTypes) {
  EXPECT_OK(BucketOf(1.f));
  EXPECT_THAT(client_.RunPipeline("absent", {}), Fails(Code::kNotFound, "absent"));
  for (int i = 0; i < 5; ++i) EXPECT_OK(BucketOf(1.0));
  EXPECT_TRUE(server_.HasCounted("RunPipeline", "OK", 6));
  EXPECT_TRUE(server_.HasCounted("RunPipeline", "INVALID_ARGUMENT", 1));
  EXPECT_TRUE(server_.HasCounted("ListPipelines", "OK", 1));

  // A refusal that no conversion would cure is the server's own, and the call is not sent again.
  EXPECT_THAT(client_.RunPipeline("ranker", {{"price", Vec<double>({1})}}), IsInvalid("ids"));
  EXPECT_TRUE(server_.HasCounted("ListPipelines", "OK", 2));
  EXPECT_TRUE(server_.HasCounted("RunPipeline", "INVALID_ARGUMENT", 2));
}

TEST_F(PipelineClientTest, FollowsAReloadThatChangesAnInput) {
  EXPECT_EQ(Must(BucketOf(0.1)), Vec<int32_t>({1}));
  ReloadWithPrice(DType::kDouble);
  EXPECT_EQ(Must(BucketOf(0.1)), Vec<int32_t>({0}));
  ReloadWithPrice(DType::kInt32);
  EXPECT_THAT(BucketOf(0.5), IsInvalid("input \"price\""));
  // The input no longer fits what the client remembers, but it does fit the pipeline.
  ReloadWithPrice(DType::kFloat);
  EXPECT_EQ(Must(BucketOf(0.5)), Vec<int32_t>({1}));
}

}  // namespace
}  // namespace tensorops
