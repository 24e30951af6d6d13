add_compile_definitions(TENSOROPS_VERSION="${PROJECT_VERSION}")

# Each op registers itself, so nothing names these files, here or in the code.
file(GLOB op_sources CONFIGURE_DEPENDS ops/*.cc)
add_library(tensorops_op_table STATIC ${op_sources})
target_link_libraries(tensorops_op_table PUBLIC tensorops_ops tensorops_pipeline tensorops_wire)

# What requests mean. It needs no gRPC, so tests and fuzzers can drive it directly.
add_library(tensorops_services STATIC
  calls/call.cc
  calls/map_counters.cc
  calls/request_bytes.cc
  calls/slow_clients.cc
  pipelines/compile.cc
  pipelines/directory.cc
  pipelines/step_fields.cc
  services/inference_service.cc
  services/inference_tensors.cc
  services/map_service.cc
  services/map_transfers.cc
  services/op_service.cc
  services/pipeline_runs.cc
  services/pipeline_service.cc
  services/services.cc
  services/status_services.cc)
target_link_libraries(tensorops_services
  PUBLIC "$<LINK_LIBRARY:WHOLE_ARCHIVE,tensorops_op_table>" tensorops_standard_proto
         prometheus-cpp::core spdlog::spdlog)

add_library(tensorops_transport STATIC
  admission/access.cc
  admission/congestion.cc
  admission/dispatcher.cc
  config/address.cc
  metrics/metrics.cc
  metrics/metrics_endpoint.cc
  transport/listener.cc
  transport/rpc.cc
  transport/rpc_server.cc
  transport/tls.cc)
target_link_libraries(tensorops_transport
  PUBLIC tensorops_services tensorops_grpc_bridge
  PRIVATE civetweb::civetweb OpenSSL::SSL)

add_executable(tensorops-server flags.cc logging.cc main.cc open_device.cc open_store.cc
  salvage_command.cc signals.cc)
target_link_libraries(tensorops-server
  PRIVATE tensorops_calibration tensorops_cuda tensorops_disk tensorops_redis tensorops_transport CLI11::CLI11
          nlohmann_json::nlohmann_json)
if(TARGET absl::log_initialize)
  target_link_libraries(tensorops-server
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink absl::log_sink_registry)
endif()
# No symbol of it is named here, so the linker must be told to keep it.
target_link_options(tensorops-server PRIVATE LINKER:--no-as-needed)
target_link_libraries(tensorops-server PRIVATE PkgConfig::jemalloc)
# Full optimisation would take long, for code that runs once. None at all will not do: the linker
# gives the whole program these files' copies of std::string's members.
target_compile_options(tensorops-server PRIVATE -O1)
