add_library(tensorops_load_calls STATIC
  generator.cc
  http_calls.cc
  workload/maps.cc
  workload/pipelines.cc
  workload/scenario.cc
  workload/workload.cc)
target_link_libraries(tensorops_load_calls
  PUBLIC tensorops_client tensorops_formats
  PRIVATE tensorops_http tensorops_ops nlohmann_json::nlohmann_json OpenSSL::SSL)

add_library(tensorops_load STATIC
  report/chart.cc
  report/html.cc
  report/json.cc
  report/summary.cc
  runner.cc)
target_link_libraries(tensorops_load
  PUBLIC tensorops_load_calls
  PRIVATE nlohmann_json::nlohmann_json)
# These do their work outside the measurement, so optimising them fully would only cost build time.
target_compile_options(tensorops_load PRIVATE -O1)
