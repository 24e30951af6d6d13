tensorops_test(core_test SOURCES runtime_test.cc shared_map_test.cc tensor_test.cc
  LIBRARIES tensorops_runtime)
tensorops_sources(sources maps)
tensorops_test(maps_test SHARDS 3 SOURCES ${sources}
  LIBRARIES tensorops_disk tensorops_mirror tensorops_test_redis)
target_compile_definitions(maps_test
  PRIVATE TENSOROPS_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/maps/fixtures")

add_subdirectory(ops)
