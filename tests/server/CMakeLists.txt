tensorops_test(server_test
  SOURCES access_test.cc congestion_test.cc crash_test.cc lifecycle_test.cc limits_test.cc
          maps_test.cc ops_test.cc pipelines_test.cc raw_call.cc
  LIBRARIES tensorops_client tensorops_services tensorops_test_server gRPC::grpc++)
# It destroys an absl::Mutex, which without NDEBUG needs a symbol that recent release builds lack.
set_source_files_properties(raw_call.cc PROPERTIES COMPILE_OPTIONS -DNDEBUG)
