add_executable(server_bench EXCLUDE_FROM_ALL main.cc overload.cc refresh.cc storage.cc)
target_link_libraries(server_bench
  PRIVATE tensorops_client tensorops_grpc_bridge tensorops_test_server)
