# Messages only. Both ends move raw bytes through gRPC's generic API, so no stubs are generated.
function(tensorops_proto_library name)
  add_library(${name} STATIC ${ARGN})
  protobuf_generate(TARGET ${name} IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
  # Generated files have local names in common.
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_compile_options(${name} PRIVATE -w)
endfunction()

tensorops_proto_library(tensorops_proto
  tensorops/v1/backup.proto
  tensorops/v1/errors.proto
  tensorops/v1/info.proto
  tensorops/v1/maps.proto
  tensorops/v1/ops.proto
  tensorops/v1/pipeline.proto
  tensorops/v1/tables.proto
  tensorops/v1/tensor.proto)

# Apart from the above, so that a program with its own copy of these can link the client library.
tensorops_proto_library(tensorops_standard_proto
  grpc/health/v1/health.proto
  grpc/reflection/v1/reflection.proto
  inference/inference.proto)
# Only the server needs it, so a build of the client library alone leaves it out.
set_target_properties(tensorops_standard_proto PROPERTIES EXCLUDE_FROM_ALL ON)
