# The programs need the releases that scripts/requirements/conda.txt pins. The client library also
# builds on older ones, from gRPC 1.51 on.

# The client library's. tensoropsConfig.cmake finds the same for an installed copy.
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
# gRPC finds Protobuf as its own build did. Only Protobuf's config file knows that recent releases
# need Abseil, and old ones have no such file.
find_package(gRPC CONFIG REQUIRED)
if(NOT TARGET protobuf::libprotobuf OR NOT COMMAND protobuf_generate)
  find_package(Protobuf REQUIRED)
endif()

if(NOT TENSOROPS_PROGRAMS)
  return()
endif()
if(gRPC_VERSION VERSION_LESS 1.83)
  message(FATAL_ERROR "The programs need gRPC 1.83, but this is ${gRPC_VERSION}. Run scripts/build, "
                      "or pass -DTENSOROPS_PROGRAMS=OFF to build only the client library.")
endif()

find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(onnxruntime CONFIG REQUIRED)
find_package(RocksDB CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(civetweb CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(jemalloc REQUIRED IMPORTED_TARGET jemalloc)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis)
