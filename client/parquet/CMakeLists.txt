# The module that reads and writes Parquet. Arrow takes 9 ms to load, and exports an OpenSSL of its
# own, so no program links it: tensorops_formats opens this when it first meets such a file.
find_path(PARQUET_INCLUDE_DIR parquet/file_reader.h REQUIRED)
find_library(ARROW_LIBRARY arrow REQUIRED)
find_library(PARQUET_LIBRARY parquet REQUIRED)

tensorops_sources(sources .)
add_library(tensorops_parquet MODULE ${sources})
set_target_properties(tensorops_parquet PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(tensorops_parquet SYSTEM PRIVATE ${PARQUET_INCLUDE_DIR})
target_include_directories(tensorops_parquet PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tensorops_parquet
  PRIVATE ${PARQUET_LIBRARY} ${ARROW_LIBRARY} absl::statusor fmt::fmt)
# The programs export nothing to it. A sanitizer's functions are the exception.
if(NOT TENSOROPS_SANITIZE)
  target_link_options(tensorops_parquet PRIVATE LINKER:--no-undefined)
endif()
