add_library(tensorops_wire STATIC
  entry_messages.cc
  map_messages.cc
  message_writer.cc
  pipeline_text.cc
  table_messages.cc
  tensor_decoder.cc)
target_link_libraries(tensorops_wire PUBLIC tensorops_tensor tensorops_proto)

add_library(tensorops_grpc_bridge STATIC grpc_bridge.cc)
target_link_libraries(tensorops_grpc_bridge PUBLIC tensorops_wire gRPC::grpc++ absl::flags_reflection)

if(TENSOROPS_PROGRAMS)
  add_subdirectory(http)
endif()
