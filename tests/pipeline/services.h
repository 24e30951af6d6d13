#pragma once

#include <google/protobuf/text_format.h>
#include <spdlog/spdlog.h>

#include "core/maps/local/local_store.h"
#include "server/calls/placement.h"
#include "server/services/services.h"
#include "tests/support/tables.h"
#include "tests/support/temp_dir.h"

namespace tensorops::server {

using Code = absl::StatusCode;

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) {
    throw std::invalid_argument("not a message: " + text);
  }
  return message;
}

// The handlers without a transport, so that sanitizers can see into all of a call.
class ServicesTest : public testing::Test {
 protected:
  explicit ServicesTest(const std::string& shared_memory_prefix = "")
      : backend_(ConfigWith(shared_memory_prefix)) {
    spdlog::set_level(spdlog::level::off);
    backend_.SetStore(Must(OpenLocalStore({.max_bytes = 64 * kMiB, .max_maps = 16})));
    backend_.phase = Backend::Phase::kServing;
  }

  template <typename Response>
  absl::StatusOr<Response> Send(std::string_view name, const google::protobuf::Message& request) {
    const Methods& methods = AllMethods();
    Call call(backend_,
              *std::find_if(methods.begin(), methods.end(),
                            [&](const Method& method) { return method.name == name; }),
              {.peer = "unix:"});
    const std::string bytes = request.SerializeAsString();
    RETURN_IF_ERROR(call.Receive({{bytes}, bytes.size()}));
    ASSIGN_OR_RETURN(placement_, ChoosePlacement(call, is_alone_));
    ASSIGN_OR_RETURN(Action action, RunPlaced(call, placement_));
    Response response;
    EXPECT_TRUE(response.ParseFromString(std::move(*action.reply).Flatten()));
    return response;
  }

  // Gives the map's id.
  uint64_t LoadMap(const std::string& name, const Tensor& keys, const Tensor& values) {
    const MapSpec spec = {
        {keys.dtype()}, {values.dtype(), Shape(values.shape().begin() + 1, values.shape().end())}};
    const auto import = Must(Must(backend_.store())->BeginImport({}, {name, spec, true, 0, true}));
    Budget budget;
    EXPECT_OK(import->Add({}, Must(EncodeEntries(import->codec(), {keys, values}, budget))));
    return Must(import->Commit({})).map_id;
  }

  absl::Status LoadPipeline(const std::string& file, const std::string& text) {
    WriteFile(directory_ / file, text);
    return backend_.pipelines.LoadFiles(directory_.path(), backend_.config.max_message_bytes);
  }

  static Config ConfigWith(const std::string& shared_memory_prefix) {
    Config config;
    config.threads = 3;
    config.max_message_bytes = 8 * kMiB;
    config.shared_memory_prefix = shared_memory_prefix;
    return config;
  }

  TempDir directory_;
  Backend backend_;
  // Whether calls are taken as the server's only one.
  bool is_alone_ = false;
  // Of the last call.
  Placement placement_ = Placement::kInline;
};

}  // namespace tensorops::server
