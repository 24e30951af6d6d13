// Takes bytes as an HTTP connection would, and serves the request that they make.
#include <spdlog/spdlog.h>
#include <nlohmann/json.hpp>

#include <cstdlib>

#include "core/maps/local/local_store.h"
#include "server/calls/placement.h"
#include "server/services/http_api.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

Backend& SharedBackend() {
  static Backend* const backend = [] {
    spdlog::set_level(spdlog::level::off);
    Config config;
    config.max_message_bytes = kMiB;
    config.max_inflight_bytes = 4 * kMiB;
    auto* fresh = new Backend(config);
    fresh->SetStore(*OpenLocalStore({.max_bytes = kMiB, .max_maps = 1}));
    Require(fresh->pipelines.LoadFiles(PIPELINE_DIRECTORY, kMiB).ok());
    return fresh;
  }();
  return *backend;
}

// A request that gives no length has all the rest as its body, so that mutations reach the JSON.
std::optional<http::Message> ReadMessage(http::MessageReader::Kind kind, std::string_view bytes) {
  const auto reader = http::MessageReader::Create(kind);
  while (!reader->is_complete()) {
    const absl::StatusOr<size_t> used = reader->Take(bytes);
    if (!used.ok() || *used == 0) return std::nullopt;
    bytes.remove_prefix(*used);
  }
  if (reader->message.body.empty()) reader->message.body = bytes;
  return std::move(reader->message);
}

absl::StatusOr<wire::MessageWriter> Serve(HttpExchange& exchange, const std::string& body) {
  RETURN_IF_ERROR(exchange.refusal());
  const auto method = std::ranges::find(AllMethods(), exchange.path(), &Method::path);
  Require(method != AllMethods().end());
  Call call(SharedBackend(), *method, {.translator = &exchange});
  RETURN_IF_ERROR(call.Receive({{body}, body.size(), std::make_shared<int>()}));
  ASSIGN_OR_RETURN(const Placement placement, ChoosePlacement(call, /*alone=*/true));
  ASSIGN_OR_RETURN(Action action, RunPlaced(call, placement));
  return call.Translate(std::move(action.reply).value_or(wire::MessageWriter()));
}

void Run(std::string_view bytes) {
  const std::optional<http::Message> request =
      ReadMessage(http::MessageReader::Kind::kRequest, bytes);
  if (!request || request->method == "HEAD") return;
  HttpExchange exchange(*request);
  const absl::StatusOr<wire::MessageWriter> reply = Serve(exchange, request->body);
  const std::string written =
      exchange.Respond(reply.status(), reply.value_or(wire::MessageWriter()), true).Flatten();
  Require(SharedBackend().inflight_bytes.used() == 0);

  // Whatever came in, what goes out is HTTP and JSON, and blames the client for any failure.
  const http::Message response =
      ReadMessage(http::MessageReader::Kind::kResponse, written).value_or(http::Message());
  Require(response.status == 200 || response.status / 100 == 4);
  const std::optional<std::string_view> length = response.Header(http::kJsonLengthHeader);
  Require(nlohmann::json::accept(
      response.body.substr(0, length ? std::stoul(std::string(*length)) : std::string::npos)));
  if (!reply.ok() || !exchange.takes_body()) return;
  Budget unlimited;
  Require(http::ReadInferenceBody({response.body, nullptr}, length, unlimited).ok());
}

}  // namespace
}  // namespace tensorops::server

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tensorops::server::Run({reinterpret_cast<const char*>(data), size});
  return 0;
}
