tensorops_sources(sources .)
add_library(tensorops_models STATIC ${sources})
target_link_libraries(tensorops_models
  PUBLIC tensorops_onnx tensorops_pipeline tensorops_proto
  PRIVATE tensorops_onnx_outline spdlog::spdlog)
