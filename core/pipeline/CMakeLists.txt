add_library(tensorops_pipeline STATIC
  pipeline.cc
  pipeline_run.cc
  reference.cc
  value_spec.cc)
target_link_libraries(tensorops_pipeline PUBLIC tensorops_maps)
