add_compile_definitions(TENSOROPS_VERSION="${PROJECT_VERSION}")

# Each op registers itself, so nothing names these files, here or in the code.
tensorops_sources(sources ops)
add_library(tensorops_op_table STATIC ${sources})
target_link_libraries(tensorops_op_table PUBLIC tensorops_ops tensorops_pipeline tensorops_wire)

add_subdirectory(models)

# What requests mean. It needs no gRPC, so tests and fuzzers can drive it directly.
tensorops_sources(sources calls pipelines services shared_memory)
add_library(tensorops_services STATIC ${sources})
target_link_libraries(tensorops_services
  PUBLIC "$<LINK_LIBRARY:WHOLE_ARCHIVE,tensorops_op_table>" tensorops_models tensorops_standard_proto
         tensorops_http prometheus-cpp::core spdlog::spdlog)

# How calls are admitted, scheduled and measured, whichever transport carries them.
tensorops_sources(sources admission config executor metrics)
add_library(tensorops_executor STATIC ${sources})
target_link_libraries(tensorops_executor
  PUBLIC tensorops_services
  PRIVATE civetweb::civetweb OpenSSL::Crypto)

tensorops_sources(sources http transport)
add_library(tensorops_transport STATIC ${sources})
target_link_libraries(tensorops_transport
  PUBLIC tensorops_executor tensorops_grpc_bridge
  PRIVATE OpenSSL::SSL)

tensorops_sources(sources .)
add_executable(tensorops-server ${sources})
target_link_libraries(tensorops-server
  PRIVATE tensorops_calibration tensorops_cuda tensorops_disk tensorops_mirror tensorops_transport CLI11::CLI11
          nlohmann_json::nlohmann_json
          absl::log_globals absl::log_initialize absl::log_sink absl::log_sink_registry)
# No symbol of it is named here, so the linker must be told to keep it.
target_link_options(tensorops-server PRIVATE LINKER:--no-as-needed)
target_link_libraries(tensorops-server PRIVATE PkgConfig::jemalloc)
if(TENSOROPS_SANITIZE)
  target_compile_definitions(tensorops-server PRIVATE TENSOROPS_SANITIZED)
endif()
# Full optimisation would take long, for code that runs once. None at all will not do: the linker
# gives the whole program these files' copies of std::string's members.
target_compile_options(tensorops-server PRIVATE -O1)
