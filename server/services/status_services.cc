#include <google/protobuf/descriptor.pb.h>

#include <set>
#include <string>

#include "core/cpu/target.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "server/calls/registration.h"
#include "server/services/services.h"
#include "tensorops/v1/errors.pb.h"
#include "tensorops/v1/info.pb.h"

// gRPC's own health and reflection services would parse any request, from anyone, before our access
// rules and limits saw it, and its reflection does not list methods that are served generically.
namespace tensorops::server {
namespace {

namespace health = ::grpc::health::v1;
namespace reflection = ::grpc::reflection::v1;
using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using Then = Action::Then;
using wire::MessageWriter;

// Those that have a descriptor, which leaves out reflection's v1alpha name.
const std::set<std::string>& ServiceNames() {
  static const std::set<std::string> names = [] {
    // No message uses errors.proto, so nothing else would link it in.
    static_cast<void>(v1::Reason_descriptor());
    std::set<std::string> described;
    for (const Method& method : AllMethods()) {
      if (DescriptorPool::generated_pool()->FindServiceByName(method.service) != nullptr) {
        described.insert(method.service);
      }
    }
    return described;
  }();
  return names;
}

health::HealthCheckResponse HealthOf(Call& call, const std::string& service) {
  using Response = health::HealthCheckResponse;
  Response response;
  if (!service.empty() && !ServiceNames().contains(service)) {
    response.set_status(Response::SERVICE_UNKNOWN);
  } else {
    const bool ready = call.backend().phase == Backend::Phase::kServing;
    response.set_status(ready ? Response::SERVING : Response::NOT_SERVING);
  }
  return response;
}

absl::Status HandleCheck(Call& call, const health::HealthCheckRequest& request,
                         MessageWriter& reply) {
  const health::HealthCheckResponse response = HealthOf(call, request.service());
  if (response.status() == health::HealthCheckResponse::SERVICE_UNKNOWN) {
    return Error(absl::StatusCode::kNotFound, "there is no service {}", Quoted(request.service()));
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

class WatchHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<health::HealthCheckRequest>());
    service_ = request->service();
    return OnContinue(call);
  }

  // A watch never ends by itself, so it must not be left to hold up a shutdown.
  absl::StatusOr<Action> OnContinue(Call& call) override {
    const bool closing = call.backend().phase == Backend::Phase::kClosing;
    const health::HealthCheckResponse response = HealthOf(call, service_);
    Action action{std::nullopt, closing ? Then::kFinish : Then::kPause};
    if (std::exchange(sent_, response.status()) != response.status())
      action.reply.emplace(response);
    return action;
  }

 private:
  std::string service_;
  health::HealthCheckResponse::ServingStatus sent_ = health::HealthCheckResponse::UNKNOWN;
};

void AddWithImports(const FileDescriptor& file, std::set<const FileDescriptor*>& added,
                    reflection::FileDescriptorResponse& response) {
  if (!added.insert(&file).second) return;
  google::protobuf::FileDescriptorProto description;
  file.CopyTo(&description);
  file.CopyJsonNameTo(&description);
  response.add_file_descriptor_proto(description.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i) {
    AddWithImports(*file.dependency(i), added, response);
  }
}

reflection::ServerReflectionResponse Reflect(const reflection::ServerReflectionRequest& request) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  reflection::ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  const std::set<std::string>& services = ServiceNames();
  const FileDescriptor* file = nullptr;
  if (request.has_file_by_filename()) file = pool.FindFileByName(request.file_by_filename());
  if (request.has_file_containing_symbol()) {
    file = pool.FindFileContainingSymbol(request.file_containing_symbol());
  }

  if (file != nullptr) {
    std::set<const FileDescriptor*> added;
    AddWithImports(*file, added, *response.mutable_file_descriptor_response());
  } else if (request.has_list_services()) {
    for (const std::string& name : services) {
      response.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (const std::string& type = request.all_extension_numbers_of_type();
             pool.FindMessageTypeByName(type) != nullptr) {
    response.mutable_all_extension_numbers_response()->set_base_type_name(type);  // None has any.
  } else {
    response.mutable_error_response()->set_error_code(
        static_cast<int>(absl::StatusCode::kNotFound));
    response.mutable_error_response()->set_error_message("no such file, symbol or extension");
  }
  return response;
}

class ReflectionHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<reflection::ServerReflectionRequest>());
    // The reply repeats the request, and its host once more; then it is serialized.
    RETURN_IF_ERROR(call.context().budget().Charge("the reply", 4, request->ByteSizeLong()));
    return Action{MessageWriter(Reflect(*request)), Then::kRead};
  }

  absl::Status OnRequestsEnded() override { return absl::OkStatus(); }
};

absl::Status HandleInfo(Call& call, const v1::GetServerInfoRequest&, MessageWriter& reply) {
  const Config& config = call.backend().config;
  v1::GetServerInfoResponse response;
  response.set_version(TENSOROPS_VERSION);
  response.set_device(call.backend().device->usable() ? "cuda" : "cpu");
  response.set_simd_target(std::string(cpu::SimdTargetName()));
  response.set_threads(static_cast<int32_t>(config.threads));
  response.set_store(config.store.substr(0, config.store.find(':')));
  response.set_max_message_bytes(static_cast<int64_t>(config.max_message_bytes));
  response.set_max_map_bytes(static_cast<int64_t>(config.max_map_bytes));
  response.set_max_maps(static_cast<int64_t>(config.max_maps));
  reply.AddFields(response);
  return absl::OkStatus();
}

}  // namespace

void AddStatusServices(Methods& methods) {
  ServiceBuilder health(methods, "grpc.health.v1.Health");
  health.Unary("Check", kOpenToAll, HandleCheck);
  health.Streaming<WatchHandler>("Watch", kOpenToAll);
  for (const char* name :
       {"grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"}) {
    ServiceBuilder(methods, name)
        .Streaming<ReflectionHandler>("ServerReflectionInfo", kLargeStateless);
  }
  ServiceBuilder(methods, "tensorops.v1.InfoService")
      .Unary("GetServerInfo", kStateless, HandleInfo);
}

}  // namespace tensorops::server
