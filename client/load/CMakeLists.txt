add_library(tensorops_load STATIC
  dlrm.cc
  generator.cc
  maps.cc
  report/chart.cc
  report/html.cc
  report/json.cc
  report/summary.cc
  runner.cc
  scenario.cc
  server_pipeline.cc
  workload.cc)
target_link_libraries(tensorops_load
  PUBLIC tensorops_cli_io tensorops_client
  PRIVATE tensorops_ops nlohmann_json::nlohmann_json)
# These do their work outside the measurement, so optimising them fully would only cost build time.
set_source_files_properties(
  report/chart.cc report/html.cc report/json.cc report/summary.cc runner.cc scenario.cc
  PROPERTIES COMPILE_OPTIONS -O1)

target_sources(tensorops_cli PRIVATE command.cc)
target_link_libraries(tensorops_cli PRIVATE tensorops_load)
