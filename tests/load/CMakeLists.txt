tensorops_test(load_test
  SOURCES parts_test.cc runs_test.cc
  LIBRARIES tensorops_load tensorops_test_server)
target_compile_definitions(load_test PRIVATE TENSOROPS_COMMAND="$<TARGET_FILE:tensorops_cli>")
add_dependencies(load_test tensorops_cli)
