add_library(faulty_files MODULE faulty_files.cc)

tensorops_test(server_test SHARDS 2
  SOURCES access_test.cc congestion_test.cc crash_test.cc crowding_test.cc lifecycle_test.cc
          limits_test.cc maps_test.cc ops_test.cc pipelines_test.cc raw_call.cc slow_clients_test.cc
          stall_test.cc
  LIBRARIES tensorops_client tensorops_transport tensorops_test_server gRPC::grpc++)
target_compile_definitions(server_test
  PRIVATE TENSOROPS_FAULTY_FILES="$<TARGET_FILE:faulty_files>")
add_dependencies(server_test faulty_files)
# It destroys an absl::Mutex, which without NDEBUG needs a symbol that recent release builds lack.
set_source_files_properties(raw_call.cc PROPERTIES COMPILE_OPTIONS -DNDEBUG)
