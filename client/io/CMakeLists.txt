add_library(tensorops_io STATIC cells.cc file.cc literal.cc text.cc)
target_link_libraries(tensorops_io PUBLIC tensorops_tensor PRIVATE nlohmann_json::nlohmann_json)
