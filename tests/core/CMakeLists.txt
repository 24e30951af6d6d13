tensorops_test(core_test SOURCES runtime_test.cc tensor_test.cc LIBRARIES tensorops_runtime)
tensorops_test(maps_test SHARDS 3
  SOURCES maps/contract_test.cc maps/disk_fault_test.cc maps/disk_format_test.cc
          maps/disk_recovery_test.cc maps/disk_room_test.cc maps/model_test.cc
          maps/options_test.cc maps/redis_test.cc maps/table_test.cc
  LIBRARIES tensorops_disk tensorops_redis tensorops_test_redis)
target_compile_definitions(maps_test
  PRIVATE TENSOROPS_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/maps/fixtures")

add_subdirectory(ops)
