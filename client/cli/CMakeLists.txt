add_executable(tensorops_cli
  command_line.cc
  connection.cc
  entry_commands.cc
  inputs.cc
  load_command.cc
  main.cc
  map_commands.cc
  op_commands.cc
  outputs.cc
  pipeline_commands.cc
  reports.cc)
set_target_properties(tensorops_cli PROPERTIES OUTPUT_NAME tensorops)
target_link_libraries(tensorops_cli PRIVATE
  tensorops_load tensorops_grpc_bridge CLI11::CLI11)
target_compile_definitions(tensorops_cli PRIVATE TENSOROPS_VERSION="${PROJECT_VERSION}")
# These files only pass whole tensors along, so optimising them fully would only cost build time.
target_compile_options(tensorops_cli PRIVATE -O1)
