tensorops_fuzzer(request_fuzzer
  SOURCES request_fuzzer.cc LIBRARIES tensorops_services SEEDS seeds/request)
target_compile_definitions(request_fuzzer
  PRIVATE PIPELINE_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/pipelines")
tensorops_fuzzer(record_fuzzer
  SOURCES record_fuzzer.cc LIBRARIES tensorops_disk SEEDS seeds/record)
tensorops_fuzzer(http_fuzzer
  SOURCES http_fuzzer.cc LIBRARIES tensorops_services nlohmann_json::nlohmann_json SEEDS seeds/http)
target_compile_definitions(http_fuzzer
  PRIVATE PIPELINE_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/http_pipelines")
