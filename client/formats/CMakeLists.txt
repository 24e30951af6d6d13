# It needs no gRPC, so the fuzzers can link it.
find_library(CSV_LIBRARY csv REQUIRED)

add_library(tensorops_formats STATIC
  csv.cc
  csv_table.cc
  display.cc
  files.cc
  format.cc
  json.cc
  npy.cc
  proto.cc)
target_link_libraries(tensorops_formats PUBLIC tensorops_io PRIVATE tensorops_wire ${CSV_LIBRARY})
