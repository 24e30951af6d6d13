cmake_minimum_required(VERSION 3.25)
project(tensorops VERSION 0.1.0 LANGUAGES C CXX)

option(TENSOROPS_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TENSOROPS_WERROR "Treat warnings as errors" OFF)
option(TENSOROPS_FUZZ "Instrument for libFuzzer, and build its targets (Clang)" OFF)
set(TENSOROPS_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(core)
add_subdirectory(proto)
add_subdirectory(wire)
add_subdirectory(server)
add_subdirectory(client)

if(TENSOROPS_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
