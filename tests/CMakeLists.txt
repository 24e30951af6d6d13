find_package(GTest CONFIG REQUIRED)

# One test program. Tests are compiled lightly: optimising them costs more time than it saves.
# A slow one runs as several SHARDS, named NAME.0 and so on, which can go side by side.
function(tensorops_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SHARDS" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0 -UNDEBUG
                         $<$<BOOL:${TENSOROPS_FUZZ}>:-fno-sanitize=fuzzer-no-link>)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(NOT arg_SHARDS)
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
    set_tests_properties(${name} PROPERTIES TIMEOUT 600)
    return()
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}.${shard} COMMAND ${name} --gtest_brief=1)
    set_tests_properties(${name}.${shard} PROPERTIES TIMEOUT 600
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

# A libFuzzer target, built only with TENSOROPS_FUZZ. Its test is a short run from a fixed seed.
function(tensorops_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SEEDS" "SOURCES;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  if(NOT TENSOROPS_FUZZ)
    return()
  endif()
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
  # libFuzzer adds what it finds to the first directory.
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/${name}_corpus)
  file(MAKE_DIRECTORY ${corpus})
  cmake_path(ABSOLUTE_PATH arg_SEEDS)
  add_test(NAME ${name}
           COMMAND ${name} -seed=1 -runs=100000 -max_total_time=15 -max_len=2048 -verbosity=0
                   -malloc_limit_mb=512 ${corpus} ${arg_SEEDS})
  set_tests_properties(${name} PROPERTIES LABELS fuzz)
endfunction()
add_custom_target(fuzzers)

add_library(tensorops_test_server STATIC support/server_process.cc)
target_include_directories(tensorops_test_server PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(tensorops_test_server
  PUBLIC TENSOROPS_SERVER_BINARY="$<TARGET_FILE:tensorops-server>")
target_link_libraries(tensorops_test_server PRIVATE civetweb::civetweb)
add_dependencies(tensorops_test_server tensorops-server)

add_subdirectory(core)
add_subdirectory(cuda)
add_subdirectory(wire)
add_subdirectory(pipeline)
add_subdirectory(server)
add_subdirectory(redis)
add_subdirectory(fuzz)
add_subdirectory(bench/server)
add_subdirectory(client)
add_subdirectory(load)
add_subdirectory(bench)
add_subdirectory(sanitizers)
