#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <future>

#include "tensorops/v1/ops.pb.h"
#include "tests/bench/server/open_loop.h"
#include "tests/support/server_process.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

constexpr std::chrono::milliseconds kDeadline(50);

// The best rate of successes that callers who wait for each reply can reach.
double PeakRate(const Send& send) {
  double peak = 0;
  for (const size_t callers : {2, 4, 8}) {
    std::atomic<int> answered = 0;
    const Clock::time_point start = Clock::now();
    std::vector<std::jthread> threads(callers);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        while (SecondsSince(start) < 0.5) {
          const auto ok = std::make_shared<std::promise<bool>>();
          send([ok](const absl::Status& status) { ok->set_value(status.ok()); });
          answered += ok->get_future().get() ? 1 : 0;
        }
      });
    }
    threads.clear();
    peak = std::max(peak, answered / SecondsSince(start));
  }
  return peak;
}

void TransferDuringFlood(const ServerProcess& server, double rate, const Send& send) {
  constexpr int64_t kRows = 100'000;
  const Client client = Connect(server.address());
  std::jthread flood([&](const std::stop_token& stop) {
    for (int second = 0; second < 60 && !stop.stop_requested(); ++second) OpenLoop(rate, 1, send);
  });
  const Clock::time_point start = Clock::now();
  ImportTable(client, "transfer", kRows);
  const double import_seconds = SecondsSince(start);
  ExportStream stream = Checked(client.ExportMap("transfer"));
  while (Checked(stream.Next())) {
  }
  fmt::print("  under the same flood, {} rows import in {:.1f} s and export in {:.1f} s\n", kRows,
             import_seconds, SecondsSince(start) - import_seconds);
}

// Each round takes its own peak, since a shared host's speed drifts.
void Flood(std::string_view work, const ServerProcess& server, const Send& send) {
  std::vector<double> health;
  std::vector<double> peaks;
  std::vector<double> shares;
  size_t refused = 0;
  size_t expired = 0;
  for (int round = 0; round < 5; ++round) {
    const double peak = peaks.emplace_back(PeakRate(send));
    const std::jthread prober([&, probe = Connect(server.address())](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
        const Clock::time_point start = Clock::now();
        Checked(probe.IsServing());
        health.push_back(SecondsSince(start));
      }
    });
    const Clock::time_point start = Clock::now();
    const Outcome flood = OpenLoop(5 * peak, 3, send);
    shares.push_back(100 * static_cast<double>(flood.latencies.size()) / SecondsSince(start) /
                     peak);
    refused += flood.refused;
    expired += flood.expired;
  }
  const double peak = Quantile(peaks, 0.5);
  const Outcome after = OpenLoop(peak / 2, 1, send);

  fmt::print("Overload by {}: the peak is {:.0f} calls a second\n", work, peak);
  fmt::print("  at 5 times that, {:.0f}% of the peak succeed ({:.0f} to {:.0f})\n",
             Quantile(shares, 0.5), std::ranges::min(shares), std::ranges::max(shares));
  fmt::print("  {} refused, {} expired; health p99 {:.1f} ms\n", refused, expired,
             Quantile(health, 0.99) * 1e3);
  fmt::print("  the next second, at half the peak: {} of {} succeed\n", after.latencies.size(),
             after.latencies.size() + after.refused + after.expired);
  TransferDuringFlood(server, 5 * peak, send);
}

// A request of a few bytes, padded by the server, so that sending the excess takes almost none of
// the two's shared processors. The client library never pads, so this goes past it.
void FloodWithShuffles(const ServerProcess& server) {
  v1::StatelessShuffleRequest request;
  request.mutable_value()->set_dtype(v1::DT_UINT8);
  request.mutable_value()->mutable_tensor_shape()->add_dim()->set_size(2'000'000);
  request.add_seed(1);
  request.add_seed(2);
  const grpc::ByteBuffer bytes = wire::ToByteBuffer(wire::MessageWriter(request));
  grpc::GenericStub stub(grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()));
  Flood("shuffles of 2M bytes", server, [&](const Done& done) {
    const auto context = std::make_shared<grpc::ClientContext>();
    const auto reply = std::make_shared<grpc::ByteBuffer>();
    context->set_deadline(std::chrono::system_clock::now() + kDeadline);
    stub.UnaryCall(context.get(), "/tensorops.v1.OpService/StatelessShuffle", {}, &bytes,
                   reply.get(), [context, reply, done](const grpc::Status& status) {
                     const bool refused = status.error_code() == grpc::UNAVAILABLE;
                     done(MakeStatus(static_cast<absl::StatusCode>(status.error_code()),
                                     refused ? Reason::kOverloaded : Reason::kUnspecified,
                                     status.error_message()));
                   });
  });
}

// A refused call costs both sides the transfer of its 100 kB, unless the client holds it back.
void FloodWithLookups(bool throttle) {
  const ServerProcess server;
  const Client client = Checked(Client::Create({.addresses = {server.address()},
                                                .timeout = absl::FromChrono(kDeadline),
                                                .max_attempts = 1,
                                                .throttle = throttle}));
  const Client patient = client.WithTimeout(absl::Seconds(30));
  Checked(patient.EmptyTensorMap("table", MapSpec{{DType::kInt64}, {DType::kUint8}}));
  const Tensor keys = Tensor::Vector<uint8_t>(std::vector<uint8_t>(100'000, 1));
  Check(patient.BatchInsert("table", keys, keys));
  const std::string work =
      fmt::format("lookups of 100,000 keys, {}", throttle ? "by default" : "with no throttle");
  Flood(work, server, [&](const Done& done) {
    client.async().BatchLookup("table", keys).OnDone([done](const auto& result) {
      done(result.status());
    });
  });
}

}  // namespace

void MeasureOverload() {
  FloodWithShuffles(ServerProcess());
  FloodWithLookups(true);
  FloodWithLookups(false);
}

}  // namespace tensorops::bench
