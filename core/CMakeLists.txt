if(TENSOROPS_SANITIZE)
  add_compile_options(-O1)
endif()

# Tensors and what they rest on. The client library needs no more of the core than this.
add_library(tensorops_tensor STATIC
  base/memory.cc
  base/status.cc
  runtime/budget.cc
  tensor/builder.cc
  tensor/convert.cc
  tensor/dtype.cc
  tensor/shape.cc
  tensor/tensor.cc)
target_include_directories(tensorops_tensor PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(tensorops_tensor PUBLIC
  absl::cord absl::inlined_vector absl::statusor absl::strings absl::time fmt::fmt Threads::Threads)

if(NOT TENSOROPS_PROGRAMS)
  return()
endif()

add_library(tensorops_runtime STATIC
  runtime/context.cc
  runtime/copy.cc
  runtime/machine.cc
  runtime/thread_pool.cc)
target_link_libraries(tensorops_runtime PUBLIC tensorops_tensor)

add_library(tensorops_offload STATIC
  offload/jobs.cc
  offload/offload.cc
  offload/search_trees.cc
  offload/transfer.cc)
target_link_libraries(tensorops_offload PUBLIC tensorops_cpu tensorops_runtime)

add_library(tensorops_calibration STATIC calibration/startup.cc calibration/trials.cc)
target_link_libraries(tensorops_calibration PUBLIC tensorops_ops)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(ops)
add_subdirectory(redis)
add_subdirectory(maps)
add_subdirectory(onnx)
add_subdirectory(pipeline)
