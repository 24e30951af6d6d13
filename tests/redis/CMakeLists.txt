add_library(tensorops_test_redis STATIC redis_process.cc)
target_include_directories(tensorops_test_redis PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tensorops_test_redis PRIVATE PkgConfig::hiredis)

tensorops_test(redis_test SOURCES durability_test.cc replica_test.cc security_test.cc service_test.cc
  LIBRARIES tensorops_client tensorops_disk tensorops_mirror tensorops_test_redis tensorops_test_server)
target_compile_definitions(redis_test PRIVATE TENSOROPS_SOURCE="${PROJECT_SOURCE_DIR}")
