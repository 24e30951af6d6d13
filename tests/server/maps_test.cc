#include <atomic>
#include <thread>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

constexpr char kImport[] = "MapService/ImportMap";
constexpr char kHeader[] =
    "header { map_name: 'm' replace: true spec { key { dtype: DT_INT64 } value { dtype: DT_FLOAT "
    "shape: 1 } } }";
constexpr char kEntry[] =
    "entries { keys { dtype: DT_INT64 int64_val: 0 } values { dtype: DT_FLOAT float_val: 2 "
    "tensor_shape { dim { size: 1 } } } }";

class MapService : public ::testing::Test {
 protected:
  TempDir data_;
  TestServer server_{{"--store=dir:" + data_.path(), "--stall-timeout=2"}};
  Client client_ = server_.Connect();
};

TEST_F(MapService, ServesTheSevenTensorMapCalls) {
  const Tensor key = Tensor::Scalar<std::string_view>("k");
  const Tensor value = Tensor::Vector({1.5, 2.5});
  EXPECT_NE(Must(client_.EmptyTensorMap("m")).map_id, 0);
  EXPECT_FALSE(Must(client_.TensorMapHasKey("m", key)));
  EXPECT_OK(client_.TensorMapInsert("m", key, value));
  EXPECT_TRUE(Must(client_.TensorMapHasKey("m", key)));
  EXPECT_EQ(Must(client_.TensorMapLookup("m", key, DType::kDouble)), value);
  EXPECT_EQ(Must(client_.TensorMapSize("m")), 1);
  EXPECT_EQ(Must(client_.TensorMapStackKeys("m")), Must(key.Reshape({1})));
  EXPECT_OK(client_.TensorMapErase("m", key));
  EXPECT_THAT(client_.TensorMapErase("m", key), Fails(Reason::kKeyAbsent, "{\"k\"}"));
}

TEST_F(MapService, AnAbsentMapIsNeverTakenForAnAbsentKey) {
  const absl::Status lookup = client_.TensorMapLookup("none", Tensor::Scalar(1)).status();
  EXPECT_EQ(lookup.code(), Code::kFailedPrecondition);
  EXPECT_EQ(ReasonOf(lookup), Reason::kMapAbsent);
  for (const absl::Status& status : {client_.GetMap("none").status(), client_.DeleteMap("none")}) {
    EXPECT_EQ(status.code(), Code::kNotFound);
    EXPECT_EQ(ReasonOf(status), Reason::kMapAbsent);
  }
}

TEST_F(MapService, ShortListsAreRefused) {
  ASSERT_OK(LoadTable(client_, "m", 3, 1, 1));
  const std::string keys =
      "map_name: 'm' keys { dtype: DT_INT64 int64_val: 1 tensor_shape { dim { size: 2 } } }";
  EXPECT_THAT(server_.Call("MapService/BatchErase", keys), IsInvalid("keys.int64_val has 1"));
  EXPECT_THAT(server_.Call("MapService/BatchLookup", keys + "combiner: COMBINER_SUM"),
              IsInvalid("keys.int64_val has 1"));
  EXPECT_EQ(Must(client_.TensorMapSize("m")), 3);
}

TEST_F(MapService, AnExportIsOfOneMomentAndACopyIsIndependent) {
  ASSERT_OK(LoadTable(client_, "m", 50'000, 128, 1));
  EXPECT_EQ(Must(client_.BatchLookup("m", KeyRange(0, 10'000))).values.bytes().size(), 5'120'000);
  const MapInfo copy = Must(client_.CopyMap("m", "copy"));
  EXPECT_THAT(client_.CopyMap("m", "copy"), Fails(Code::kAlreadyExists, "copy"));
  EXPECT_NE(copy.map_id, Must(client_.GetMap("m")).map_id);

  ExportStream stream = Must(client_.ExportMap("m"));
  const MapEntries last = Filled(49'000, 2'000, 128, 2);
  ASSERT_OK(client_.BatchInsert("m", last.keys, last.values));
  int64_t key_sum = 0;
  while (const std::optional<MapEntries> entries = Must(stream.Next())) {
    EXPECT_LE(entries->values.bytes().size(), kMiB);
    EXPECT_TRUE(IsUniform(entries->values) && entries->values.values<float>()[0] == 1);
    for (const int64_t key : entries->keys.values<int64_t>()) key_sum += key;
  }
  EXPECT_EQ(key_sum, int64_t{49'999} * 50'000 / 2);
  EXPECT_EQ(Must(client_.BatchLookup("copy", KeyRange(49'000, 1'000))).values,
            Filled(0, 1'000, 128, 1).values);
}

TEST_F(MapService, TransfersRunAsynchronously) {
  const auto three_batches = [](absl::StatusOr<std::optional<MapEntries>> end) {
    return
        [end = std::move(end), batch = 0]() mutable -> absl::StatusOr<std::optional<MapEntries>> {
          return batch == 3 ? end : std::optional(Filled(10 * batch++, 10, 2, 1));
        };
  };
  const AsyncClient async = client_.async();
  const ImportHeader header{"m", FloatRows(2)};
  EXPECT_THAT(async.ImportMap(header, three_batches(absl::DataLossError("bad file"))).Get(),
              Fails(Code::kDataLoss, "bad file"));
  const auto endless = async.ImportMap(header, [] { return std::optional(Filled(0, 1, 2, 1)); });
  endless.Cancel();
  EXPECT_THAT(endless.Get(), Fails(Code::kCancelled, ""));
  EXPECT_THAT(client_.GetMap("m"), Fails(Reason::kMapAbsent, ""));

  EXPECT_EQ(Must(async.ImportMap(header, three_batches(std::optional<MapEntries>())).Get()).size,
            30);
  Tensor keys;
  const auto keep_keys = [&](const MapEntries& entries) {
    keys = entries.keys;
    return absl::OkStatus();
  };
  EXPECT_EQ(Must(async.ExportMap("m", keep_keys).Get()).name, "m");
  EXPECT_EQ(keys, KeyRange(0, 30));
}

TEST_F(MapService, AnUntypedMapExportsAnEntryAMessage) {
  ImportStream import = Must(client_.ImportMap({"m"}));
  ASSERT_OK(import.Write({Tensor::Scalar(1), Tensor::Vector({true})}));
  ASSERT_OK(import.Write({Tensor::Vector({1, 2}), Tensor::Scalar(2.0)}));
  ASSERT_OK(import.Commit());
  ExportStream stream = Must(client_.ExportMap("m"));
  EXPECT_EQ(Must(stream.Next()).value().values, Tensor::Vector({true}));
  EXPECT_EQ(Must(stream.Next()).value().keys, Tensor::Vector({1, 2}));
  EXPECT_FALSE(Must(stream.Next()));
}

TEST_F(MapService, AnImportThatGoesWrongLeavesNothing) {
  const MapInfo before = Must(LoadTable(client_, "m", 10, 1, 1));
  const auto attempt = [&](const std::vector<std::string>& parts, void (RawCall::*end)()) {
    RawCall call(server_.address(), kImport);
    for (const std::string& part : parts) call.Send(part);
    if (end != nullptr) (call.*end)();
    call.Receive();
    absl::Status status = call.AwaitStatus();
    EXPECT_TRUE(server_.HasInFlight("ImportMap", 0));
    EXPECT_TRUE(server_.Reaches("store_bytes", static_cast<double>(before.bytes)));
    EXPECT_TRUE(std::distance(std::filesystem::directory_iterator(data_ / "bases"), {}) == 1);
    EXPECT_EQ(Must(client_.GetMap("m")).map_id, before.map_id);
    return status;
  };
  EXPECT_THAT(attempt({kHeader, kEntry}, &RawCall::EndRequests), Fails(Code::kAborted, "commit"));
  EXPECT_THAT(attempt({kHeader, kEntry}, &RawCall::Cancel), Fails(Code::kCancelled, ""));
  EXPECT_THAT(attempt({kHeader, kEntry, "commit { entry_count: 2 }"}, nullptr),
              Fails(Code::kAborted, "is 2, but 1 entries arrived"));
  EXPECT_THAT(attempt({kEntry}, nullptr), IsInvalid("one header"));
  EXPECT_THAT(attempt({kHeader, kHeader}, nullptr), IsInvalid("one header"));
  EXPECT_THAT(attempt({kHeader, kEntry, "entries {}"}, nullptr), IsInvalid("keys.dtype"));
  EXPECT_THAT(attempt({kHeader, kEntry}, nullptr), Fails(Code::kCancelled, ""));
  EXPECT_THAT(server_.log(), HasSubstr("has stalled"));
}

TEST_F(MapService, EachReplyComesFromOneVersionOfATable) {
  for (const char* name : {"a", "b"}) {
    ASSERT_OK(LoadTable(client_, name, 5'000, 16, 1));
    ASSERT_OK(LoadTable(client_, std::string(name) + ".next", 5'000, 16, 2));
  }
  std::atomic<int> replies = 0;
  const std::jthread reader([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++replies) {
      const auto result = client_.BatchLookup(replies % 2 == 0 ? "a" : "b", KeyRange(0, 5'000));
      EXPECT_TRUE(result.ok() && IsUniform(result->values)) << result.status();
    }
  });
  for (int swaps = 0; swaps < 21 || (replies < 20 && swaps < 10'001) || swaps % 2 == 0; ++swaps) {
    ASSERT_OK(client_.SwapMaps({{"a.next", "a"}, {"b.next", "b"}}));
  }
  for (const char* name : {"a", "b"}) {
    EXPECT_EQ(Must(client_.BatchLookup(name, KeyRange(0, 1))).values, Filled(0, 1, 16, 2).values);
  }
}

TEST_F(MapService, ResidentMemoryLevelsOffAndFallsAfterADelete) {
  constexpr size_t kTableBytes = 40'000 * 1024;
  const size_t empty = server_.MemoryBytes("VmRSS");
  for (int i = 0; i < 10; ++i) ASSERT_OK(LoadTable(client_, "m", 40'000, 256, 1));
  EXPECT_GT(server_.MemoryBytes("VmRSS"), empty + kTableBytes);
  EXPECT_LT(server_.MemoryBytes("VmHWM"), empty + 5 * kTableBytes);
  ASSERT_OK(client_.DeleteMap("m"));
  EXPECT_TRUE(
      Eventually([&] { return server_.MemoryBytes("VmRSS") < empty + kTableBytes * 3 / 4; }));
}

TEST_F(MapService, MetricsFollowCallsAndMaps) {
  const MapInfo info = Must(LoadTable(client_, "m", 1'000, 256, 1));
  // Large enough to leave the RPC thread.
  ASSERT_OK(client_.BatchLookup("m", KeyRange(5, 1'000), {Tensor::Scalar(0.F)}));
  EXPECT_THAT(client_.BatchLookup("m", KeyRange(999, 2)), Fails(Reason::kKeyAbsent, ""));
  EXPECT_THAT(client_.BatchLookup("a\"}\n", KeyRange(0, 1)), IsInvalid(R"("a\"}\n")"));
  EXPECT_THAT(CallWithBytes(server_.address(), "MapService/Odd", ""),
              Fails(Code::kUnimplemented, "Odd"));

  EXPECT_TRUE(server_.HasCounted("BatchLookup", "OK", 1));
  EXPECT_TRUE(server_.HasCounted("BatchLookup", "NOT_FOUND", 1));
  EXPECT_TRUE(server_.HasCounted("unknown", "UNIMPLEMENTED", 1));
  EXPECT_TRUE(server_.Reaches(R"(failures_total{method="BatchLookup",reason="KEY_ABSENT"})", 1));
  for (const std::string histogram : {"call", "queue", "compute"}) {
    EXPECT_TRUE(server_.Reaches(histogram + R"(_seconds_count{method="BatchLookup"})", 3));
  }
  EXPECT_GT(server_.Metric(R"(tensorops_sent_bytes_total{method="BatchLookup"})"), 1'024'000);
  EXPECT_GT(server_.Metric(R"(tensorops_received_bytes_total{method="ImportMap"})"), 1'024'000);
  EXPECT_THAT(server_.Scrape(),
              HasSubstr(R"(call_seconds_bucket{method="BatchLookup",le="0.00025"})"));
  EXPECT_EQ(server_.Metric(R"(tensorops_map_rows{map="m"})"), 1'000);
  EXPECT_EQ(server_.Metric(R"(tensorops_map_bytes{map="m"})"), info.bytes);
  EXPECT_EQ(server_.Metric(R"(tensorops_map_hits_total{map="m"})"), 996);
  EXPECT_EQ(server_.Metric(R"(tensorops_map_misses_total{map="m"})"), 6);

  ASSERT_OK(client_.DeleteMap("m"));
  EXPECT_THAT(server_.Scrape(), Not(HasSubstr("map=")));
  EXPECT_THAT(server_.Scrape(), Not(HasSubstr("Odd")));
  ASSERT_OK(client_.EmptyTensorMap("m"));
  EXPECT_EQ(server_.Metric(R"(tensorops_map_hits_total{map="m"})"), 0);
}

}  // namespace
}  // namespace tensorops
