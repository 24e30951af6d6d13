add_library(tensorops_load STATIC
  generator.cc
  report/chart.cc
  report/html.cc
  report/json.cc
  report/summary.cc
  runner.cc
  workload/maps.cc
  workload/pipelines.cc
  workload/scenario.cc
  workload/workload.cc)
target_link_libraries(tensorops_load
  PUBLIC tensorops_client tensorops_formats
  PRIVATE tensorops_ops nlohmann_json::nlohmann_json)
# These do their work outside the measurement, so optimising them fully would only cost build time.
set_source_files_properties(
  report/chart.cc report/html.cc report/json.cc report/summary.cc runner.cc workload/scenario.cc
  PROPERTIES COMPILE_OPTIONS -O1)
