#include "server/services/inference_regions.h"

#include <optional>
#include <string>

namespace tensorops::server {
namespace {

using wire::MessageWriter;

constexpr char kRegionParameter[] = "shared_memory_region";
constexpr char kOffsetParameter[] = "shared_memory_offset";
constexpr char kByteSizeParameter[] = "shared_memory_byte_size";

absl::StatusOr<uint64_t> ByteCount(const InferParameters& parameters, const std::string& name,
                                   std::optional<uint64_t> if_absent) {
  const auto entry = parameters.find(name);
  if (entry == parameters.end()) {
    if (if_absent) return *if_absent;
    return InvalidArgument("it has the parameter {}, and so needs {}", kRegionParameter, name);
  }
  const inference::InferParameter& value = entry->second;
  if (value.has_uint64_param()) return value.uint64_param();
  if (value.has_int64_param() && value.int64_param() >= 0) {
    return static_cast<uint64_t>(value.int64_param());
  }
  return InvalidArgument("the parameter {} needs an int64_param of 0 or more", name);
}

absl::Status HandleRegister(Call& call, const inference::SystemSharedMemoryRegisterRequest& request,
                            MessageWriter&) {
  ASSIGN_OR_RETURN(const Regions::Owned regions, call.regions());
  return regions.Register({request.name(), request.key(), request.offset(), request.byte_size()});
}

absl::Status HandleUnregister(Call& call,
                              const inference::SystemSharedMemoryUnregisterRequest& request,
                              MessageWriter&) {
  ASSIGN_OR_RETURN(const Regions::Owned regions, call.regions());
  regions.Unregister(request.name());
  return absl::OkStatus();
}

absl::Status HandleRegionStatus(Call& call,
                                const inference::SystemSharedMemoryStatusRequest& request,
                                MessageWriter& reply) {
  ASSIGN_OR_RETURN(const Regions::Owned regions, call.regions());
  inference::SystemSharedMemoryStatusResponse response;
  for (const Region::Description& region : regions.List()) {
    if (!request.name().empty() && region.name != request.name()) continue;
    auto& status = (*response.mutable_regions())[region.name];
    status.set_name(region.name);
    status.set_key(region.key);
    status.set_offset(region.offset);
    status.set_byte_size(region.size);
  }
  if (!request.name().empty() && response.regions().empty()) {
    return Error(Reason::kRegionAbsent, "there is no region {}", Quoted(request.name()));
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleCudaUnregister(Call&, const inference::CudaSharedMemoryUnregisterRequest&,
                                  MessageWriter&) {
  return absl::OkStatus();
}

absl::Status HandleCudaStatus(Call&, const inference::CudaSharedMemoryStatusRequest& request,
                              MessageWriter&) {
  if (request.name().empty()) return absl::OkStatus();
  return Error(Reason::kRegionAbsent, "there is no CUDA region {}", Quoted(request.name()));
}

}  // namespace

bool NamesRegion(const InferParameters& parameters) {
  return !parameters.empty() && parameters.count(std::string(kRegionParameter)) != 0;
}

absl::StatusOr<RegionPart> FindRegionPart(Call& call, const InferParameters& parameters) {
  if (parameters.empty()) return RegionPart{};
  const auto name = parameters.find(std::string(kRegionParameter));
  if (name == parameters.end()) {
    for (const std::string other : {kOffsetParameter, kByteSizeParameter}) {
      if (parameters.count(other) == 0) continue;
      return InvalidArgument("it has the parameter {}, and so needs {}", other, kRegionParameter);
    }
    return RegionPart{};
  }
  ASSIGN_OR_RETURN(const Regions::Owned regions, call.regions());
  if (!name->second.has_string_param()) {
    return InvalidArgument("the parameter {} needs a string_param", kRegionParameter);
  }
  ASSIGN_OR_RETURN(const uint64_t offset, ByteCount(parameters, kOffsetParameter, 0));
  ASSIGN_OR_RETURN(const uint64_t size, ByteCount(parameters, kByteSizeParameter, std::nullopt));
  RegionPart part;
  ASSIGN_OR_RETURN(part.region, regions.Find(name->second.string_param()));
  ASSIGN_OR_RETURN(part.bytes, part.region->Part(offset, size));
  return part;
}

void NameRegionPart(const RegionPart& part, InferParameters& parameters) {
  parameters[kRegionParameter].set_string_param(part.region->description().name);
  parameters[kOffsetParameter].set_int64_param(part.bytes.data() - part.region->bytes().data());
  parameters[kByteSizeParameter].set_int64_param(static_cast<int64_t>(part.bytes.size()));
}

void AddRegionMethods(ServiceBuilder& service) {
  // Mapping and unmapping take too long for an RPC thread.
  constexpr Needs kMapping(Role::kPredict, Cost::kLarge, StoreUse::kNone);
  service.Unary("SystemSharedMemoryRegister", kMapping, HandleRegister);
  service.Unary("SystemSharedMemoryUnregister", kMapping, HandleUnregister);
  service.Unary("SystemSharedMemoryStatus", kMapping, HandleRegionStatus);
  service.Unary("CudaSharedMemoryUnregister", kMapping, HandleCudaUnregister);
  service.Unary("CudaSharedMemoryStatus", kMapping, HandleCudaStatus);
}

}  // namespace tensorops::server
