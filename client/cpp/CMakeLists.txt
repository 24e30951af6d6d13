add_library(tensorops_client STATIC
  calls.cc
  client.cc
  messages.cc
  ops.cc
  pipelines.cc
  retry.cc
  streams.cc
  transport/blocking_stream.cc
  transport/connections.cc
  transport/pending_calls.cc)
target_link_libraries(tensorops_client
  PUBLIC tensorops_tensor
  PRIVATE tensorops_grpc_bridge)
target_compile_features(tensorops_client PUBLIC cxx_std_20)
