# It needs no gRPC, so the fuzzer can link it.
find_library(CSV_LIBRARY csv REQUIRED)
# Debian's CMake package for libzip fails unless its tools are installed too.
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

tensorops_sources(sources . parquet)
add_library(tensorops_formats STATIC ${sources})
target_link_libraries(tensorops_formats PUBLIC tensorops_io
  PRIVATE tensorops_wire ${CSV_LIBRARY} PkgConfig::libzip ${CMAKE_DL_LIBS})
# The Parquet module is found along the search path of the program that opens it.
add_dependencies(tensorops_formats tensorops_parquet)
target_link_options(tensorops_formats INTERFACE "LINKER:-rpath,$<TARGET_FILE_DIR:tensorops_parquet>")
