# Reports go to files, since a test that kills its server would not notice one in the log.
set(options "suppressions='${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp'"
            "log_path='${PROJECT_BINARY_DIR}/races/report'")
list(JOIN options " " options)
add_library(tensorops_grpc_annotations OBJECT EXCLUDE_FROM_ALL grpc_annotations.cc)
target_link_libraries(tensorops_grpc_annotations PRIVATE gRPC::grpc++)
target_compile_definitions(tensorops_grpc_annotations PRIVATE TENSOROPS_TSAN_OPTIONS="${options}")

if(TENSOROPS_SANITIZE STREQUAL "thread")
  target_link_libraries(tensorops_grpc_bridge
    INTERFACE $<BUILD_INTERFACE:$<TARGET_OBJECTS:tensorops_grpc_annotations>>)
  target_link_options(tensorops_grpc_bridge INTERFACE
    $<BUILD_INTERFACE:LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/private_templates.map>)
  tensorops_test(grpc_annotations_test SOURCES annotations_test.cc LIBRARIES tensorops_grpc_bridge)
endif()
