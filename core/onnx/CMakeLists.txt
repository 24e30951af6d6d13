tensorops_proto_library(tensorops_onnx_outline outline.proto)

tensorops_sources(sources .)
add_library(tensorops_onnx STATIC ${sources})
target_link_libraries(tensorops_onnx
  PUBLIC tensorops_runtime
  PRIVATE onnxruntime::onnxruntime tensorops_onnx_outline)
# The package names the folder two levels above its public headers.
get_target_property(headers onnxruntime::onnxruntime INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(tensorops_onnx SYSTEM PRIVATE ${headers}/core/session)
