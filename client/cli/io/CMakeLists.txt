# Reading and writing files. It needs no gRPC, so the fuzzers can link it.
find_library(CSV_LIBRARY csv REQUIRED)

add_library(tensorops_cli_io STATIC
  cells.cc
  csv_columns.cc
  csv_files.cc
  csv_records.cc
  csv_table.cc
  display.cc
  format.cc
  input.cc
  json.cc
  json_files.cc
  literal.cc
  map_files.cc
  npy.cc
  output.cc
  proto_files.cc
  streams.cc
  tensor_files.cc
  text.cc
  type_names.cc)
target_link_libraries(tensorops_cli_io
  PUBLIC tensorops_tensor
  PRIVATE tensorops_wire nlohmann_json::nlohmann_json ${CSV_LIBRARY})
