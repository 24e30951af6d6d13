tensorops_test(client_test
  SOURCES fake_server.cc transport_test.cc
  LIBRARIES tensorops_client tensorops_grpc_bridge)

tensorops_test(cli_files_test SOURCES files_test.cc LIBRARIES tensorops_cli_io)
target_compile_definitions(cli_files_test PRIVATE
  TENSOROPS_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/seeds")
