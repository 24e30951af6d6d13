tensorops_sources(sources .)
add_library(tensorops_pipeline STATIC ${sources})
target_link_libraries(tensorops_pipeline PUBLIC tensorops_maps)
