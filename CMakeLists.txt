cmake_minimum_required(VERSION 3.25)
project(tensorops VERSION 0.2.0 LANGUAGES C CXX)

include(CMakeDependentOption)
option(TENSOROPS_PROGRAMS "Build the server and the command, and not only the client library"
       ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(TENSOROPS_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL}
                       TENSOROPS_PROGRAMS OFF)
option(TENSOROPS_INSTALL "Add the install and package rules" ${PROJECT_IS_TOP_LEVEL})
option(TENSOROPS_WERROR "Treat warnings as errors" OFF)
option(TENSOROPS_FUZZ "Instrument for libFuzzer, and build its targets (Clang)" OFF)
set(TENSOROPS_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")
set(TENSOROPS_PYTHON_PREFIX "" CACHE PATH
    "Build the Python package's native module with this Python, which has NumPy and nanobind")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
if(TENSOROPS_PROGRAMS)
  include(cmake/Cuda.cmake)
endif()

add_subdirectory(proto)
add_subdirectory(core)
add_subdirectory(wire)
if(TENSOROPS_PROGRAMS)
  add_subdirectory(server)
endif()
add_subdirectory(client)

if(TENSOROPS_INSTALL)
  include(cmake/Install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/Package.cmake)
  endif()
endif()

if(TENSOROPS_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
