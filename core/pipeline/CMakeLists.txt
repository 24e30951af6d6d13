tensorops_sources(sources .)
add_library(tensorops_pipeline STATIC ${sources})
target_include_directories(tensorops_pipeline SYSTEM PRIVATE ${FARMHASH_INCLUDE_DIR})
target_link_libraries(tensorops_pipeline PUBLIC tensorops_maps PRIVATE ${FARMHASH_LIBRARY})
