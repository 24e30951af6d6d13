add_executable(redis_bench EXCLUDE_FROM_ALL main.cc)
target_link_libraries(redis_bench
  PRIVATE tensorops_client tensorops_grpc_bridge tensorops_redis tensorops_test_redis
          tensorops_test_server)
