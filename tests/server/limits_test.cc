#include <list>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

std::string Repeated(const std::string& part, size_t times) {
  std::string whole;
  for (size_t i = 0; i < times; ++i) whole += part;
  return whole;
}

std::string Delimited(char tag, const std::string& bytes) {
  std::string field(1, tag);
  size_t length = bytes.size();
  for (; length >= 0x80; length >>= 7) field += static_cast<char>(length | 0x80);
  return field + static_cast<char>(length) + bytes;
}

TEST(Limits, ASmallRequestCannotDescribeALargeAllocation) {
  const TestServer server;
  const auto with_shape = [&](const std::string& values, const std::string& dims) {
    return server.Call(kBucketize,
                       "input { dtype: DT_FLOAT " + values + " tensor_shape {" + dims + "} }");
  };
  const auto too_large = Fails(Reason::kTooLarge, "--max-message-bytes");
  EXPECT_THAT(with_shape("float_val: 1", "dim { size: 29309 } dim { size: 73270 }"), too_large);
  EXPECT_THAT(with_shape("", "dim { size: 1000000000 }"), too_large);
  EXPECT_THAT(with_shape("", Repeated("dim { size: 4294967296 }", 2)),
              IsInvalid("input.tensor_shape"));
  EXPECT_THAT(with_shape("", "dim { size: -1 }"), IsInvalid("input.tensor_shape"));
  EXPECT_THAT(
      server.Call("OpService/StatelessShuffle",
                  "value { dtype: DT_FLOAT tensor_shape { dim { size: 1099511627776 } dim {} } } "
                  "seed: [1, 2] return_permutation: true"),
      Fails(Code::kResourceExhausted, ""));
  ASSERT_OK(server.Connect().EmptyTensorMap("wide", FloatRows(1'000'000)));
  EXPECT_THAT(server.Connect().BatchLookup("wide", KeyRange(0, 1'000), {Tensor::Scalar(0.F)}),
              too_large);
  EXPECT_LT(server.MemoryBytes("VmHWM"), 80 * kMiB);
  EXPECT_OK(server.Call(kBucketize, PaddedBucketize(1)));
}

TEST(Limits, NoRequestTakesMoreThanASmallMultipleOfTheLimit) {
  constexpr size_t kLimit = 8 * kMiB;
  const TestServer server({"--max-message-bytes=8MiB"});
  const size_t idle = server.MemoryBytes("VmRSS");
  const auto split = [&](const std::string& bytes) {
    return CallWithBytes(server.address(), "OpService/SplitDedupData", bytes);
  };
  const auto too_many = Fails(Reason::kTooLarge, "so many tensors, strings or values");
  EXPECT_THAT(split(Repeated(Delimited('\x0a', ""), 2 * kMiB)), too_many);
  EXPECT_THAT(split(Delimited('\x0a', Repeated(Delimited('\x42', ""), 2 * kMiB))), too_many);
  EXPECT_THAT(split(Delimited('\x0a', Delimited('\x52', std::string(4 * kMiB, 1)))), too_many);
  EXPECT_THAT(split(Repeated("\x78\x01", 2 * kMiB)), too_many);  // Unknown fields.
  EXPECT_THAT(split(Repeated("\x08\x01", 2 * kMiB)), too_many);  // The wrong wire type.
  EXPECT_THAT(split(std::string(kLimit + 1, 0)), Fails(Reason::kTooLarge, "8388609 bytes"));
  EXPECT_THAT(
      server.Call(
          "OpService/SplitDedupData",
          Repeated("input { dtype: DT_FLOAT tensor_shape { dim { size: 500000 } } }", 1000) +
              "tuple_mask { dtype: DT_INT32 }"),
      Fails(Reason::kTooLarge, "input[4]"));
  EXPECT_OK(server.Connect().Bucketize(Vec(std::vector<float>(kLimit / 4 - 100)), {0}));
  EXPECT_LT(server.MemoryBytes("VmHWM"), idle + 8 * kLimit);

  // gRPC itself holds these, up to its quota of 64 MiB.
  EXPECT_THAT(split(std::string(400 * kMiB, 0)), Fails(Code::kResourceExhausted, ""));
  EXPECT_THAT(
      CallWithBytes(server.address(), kBucketize, std::string(400 * kMiB, 0), {.gzip = true}),
      Fails(Code::kUnimplemented, "gzip"));
  EXPECT_LT(server.MemoryBytes("VmHWM"), idle + 8 * kLimit + 96 * kMiB);
  EXPECT_OK(server.Call(kBucketize, PaddedBucketize(1)));
}

TEST(Limits, MalformedBytesAreNamedAsSuch) {
  const TestServer server;
  for (const std::string& bytes :
       {std::string("\x0a\x05\x08"), std::string("\xff\xff"), std::string(4, 0),
        std::string("\x0b\x0c"), std::string("\x12\x03\x01\x02\x03")}) {
    EXPECT_THAT(CallWithBytes(server.address(), kBucketize, bytes),
                IsInvalid("not a valid tensorops.v1.BucketizeRequest"));
  }
  EXPECT_THAT(CallWithBytes(server.address(), "MapService/GetMap", "\x0a\x01\xff"),
              IsInvalid("UTF-8"));
  EXPECT_THAT(CallWithBytes(server.address(), kHealthCheck, std::string(5000, 0)),
              Fails(Reason::kTooLarge, "4096"));
  RawCall silent(server.address(), kBucketize);
  silent.EndRequests();
  EXPECT_THAT(silent.AwaitStatus(), IsInvalid("without a request"));
}

TEST(Limits, AnUnknownFieldIsIgnoredUnlessItsNumberSaysThatItMatters) {
  const TestServer server;
  const auto list = [&](const std::string& field) {
    return CallWithBytes(server.address(), "MapService/ListMaps", field);
  };
  EXPECT_OK(list("\x98\x06\x01"));
  EXPECT_THAT(list("\xa0\x06\x01"),
              Fails(Code::kUnimplemented, "field 100 of tensorops.v1.ListMapsRequest"));
  EXPECT_THAT(CallWithBytes(server.address(), kBucketize, Delimited('\x0a', "\xa8\x06\x01")),
              Fails(Code::kUnimplemented, "field 101 of tensorops.v1.Tensor"));
  EXPECT_OK(CallWithBytes(server.address(), kHealthCheck, "\xa0\x06\x01"));
}

TEST(Admission, ExcessCallsAreRefusedWhileHealthMetricsAndTransfersGoOn) {
  const TestServer server({"--max-inflight-calls=2", "--max-bulk-calls=1"});
  const Client client = server.Connect();
  std::list<RawCall> holders;
  for (int i = 0; i < 2; ++i) holders.emplace_back(server.address(), kBucketize);
  ASSERT_TRUE(server.HasInFlight("Bucketize", 2));

  const absl::Status refusal = server.Call(kBucketize, PaddedBucketize(1)).status();
  EXPECT_THAT(refusal, Fails(Reason::kOverloaded, "--max-inflight-calls"));
  EXPECT_EQ(refusal.code(), Code::kUnavailable);
  EXPECT_TRUE(Must(client.IsServing()));
  EXPECT_OK(LoadTable(client, "m", 3'000, 8, 1));
  for (int watches = 0; watches < 3; ++watches) {
    RawCall& watch = holders.emplace_back(server.address(), "grpc.health.v1.Health/Watch");
    watch.Send("");
    EXPECT_EQ(watch.Receive().has_value(), watches < 2);
  }
  EXPECT_TRUE(Must(client.IsServing()));

  ASSERT_TRUE(server.HasInFlight("ImportMap", 0));
  holders.emplace_back(server.address(), "MapService/ImportMap");
  ASSERT_TRUE(server.HasInFlight("ImportMap", 1));
  EXPECT_THAT(client.CopyMap("m", "n"), Fails(Reason::kOverloaded, "--max-bulk-calls"));

  holders.clear();
  EXPECT_TRUE(server.HasCounted("Bucketize", "CANCELLED", 2));
  EXPECT_TRUE(server.HasInFlight("Bucketize", 0));
  EXPECT_OK(server.Call(kBucketize, PaddedBucketize(1)));
}

TEST(Admission, DecodedInputsAndUnsentRepliesCountAsBytesInFlight) {
  const TestServer server({"--max-inflight-bytes=200MB"});
  EXPECT_THAT(server.Call(kBucketize, PaddedBucketize(30'000'000)),
              Fails(Reason::kTooLarge, "--max-inflight-bytes"));
  {
    RawCall unread(server.address(), kBucketize, {.shared_connection = true});
    unread.Send(PaddedBucketize(24'900'000));
    ASSERT_TRUE(Eventually([&] { return server.Metric("tensorops_inflight_bytes") > 199e6; }));
    // On the same connection, since another client's call would displace the unread one.
    EXPECT_THAT(server.Call(kBucketize, PaddedBucketize(1'000'000), {.shared_connection = true}),
                Fails(Reason::kOverloaded, "--max-inflight-bytes"));
    const Client client = server.Connect();
    ASSERT_OK(LoadTable(client, "m", 3'000, 256, 1));
    EXPECT_EQ(ExportedRows(client, "m"), 3'000);
  }
  EXPECT_TRUE(server.Reaches("inflight_bytes", 0));
  EXPECT_OK(server.Call(kBucketize, PaddedBucketize(1'000'000)));
}

TEST(Admission, AFloodOfShortDeadlinesIsShedAndLeavesNothingBehind) {
  const TestServer server({"--threads=1"});
  const Client client = server.Connect();
  ASSERT_OK(LoadTable(client, "m", 1, 4096, 1));
  const Tensor keys = Vec(std::vector<int64_t>(2'000));  // 32 MB of reply for 16 kB of request.
  ASSERT_OK(client.BatchLookup("m", keys));
  const AsyncClient hurried = client.WithTimeout(absl::Milliseconds(50)).async();
  std::vector<Future<LookupResult>> flood;
  flood.reserve(500);
  for (int i = 0; i < 500; ++i) flood.push_back(hurried.BatchLookup("m", keys));
  EXPECT_TRUE(Must(client.IsServing()));
  for (const auto& call : flood) {
    EXPECT_THAT(call.Get().status().code(),
                ::testing::AnyOf(Code::kOk, Code::kUnavailable, Code::kDeadlineExceeded));
  }
  EXPECT_TRUE(server.HasInFlight("BatchLookup", 0));
  EXPECT_TRUE(server.Reaches("inflight_bytes", 0));
  // Doing the expired work would have looked up every call's keys.
  EXPECT_LT(server.Metric(R"(tensorops_map_hits_total{map="m"})"), 100 * 2'000);
  EXPECT_OK(client.BatchLookup("m", keys));
}

}  // namespace
}  // namespace tensorops
