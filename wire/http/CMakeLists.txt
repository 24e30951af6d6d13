# Only headers of Boost are used, and their package has no CMake file.
find_path(BOOST_INCLUDE_DIR boost/beast/http/basic_parser.hpp REQUIRED)
find_package(simdjson CONFIG REQUIRED)

tensorops_sources(sources .)
add_library(tensorops_http STATIC ${sources})
target_link_libraries(tensorops_http
  PUBLIC tensorops_wire
  PRIVATE OpenSSL::SSL simdjson::simdjson)
target_include_directories(tensorops_http SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
