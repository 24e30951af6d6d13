# For `scripts/bench wire`. Nothing else builds them.
add_executable(tensorops_echo_server EXCLUDE_FROM_ALL echo_server.cc)
# With the real server's allocator.
target_link_options(tensorops_echo_server PRIVATE LINKER:--no-as-needed)
target_link_libraries(tensorops_echo_server
  PRIVATE tensorops_grpc_bridge tensorops_runtime PkgConfig::jemalloc)

add_executable(tensorops_wire_bench EXCLUDE_FROM_ALL compare.cc)
target_link_libraries(tensorops_wire_bench
  PRIVATE tensorops_client tensorops_grpc_bridge PkgConfig::hiredis)

set_target_properties(tensorops_echo_server tensorops_wire_bench PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
