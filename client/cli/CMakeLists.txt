# The Python package's native module runs some of these commands too.
set(program main.cc load_command.cc)
tensorops_sources(sources .)
list(REMOVE_ITEM sources ${program})
add_library(tensorops_commands STATIC ${sources})
target_link_libraries(tensorops_commands
  PUBLIC tensorops_client tensorops_formats tensorops_grpc_bridge
  PRIVATE tensorops_wire CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto)

add_executable(tensorops_cli ${program})
set_target_properties(tensorops_cli PROPERTIES OUTPUT_NAME tensorops)
target_link_libraries(tensorops_cli PRIVATE tensorops_commands tensorops_load)

foreach(target tensorops_commands tensorops_cli)
  target_compile_definitions(${target} PRIVATE TENSOROPS_VERSION="${PROJECT_VERSION}")
  # These files only pass whole tensors along, so optimising them fully would only cost build time.
  target_compile_options(${target} PRIVATE -O1)
endforeach()
