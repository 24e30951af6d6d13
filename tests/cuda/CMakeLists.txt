add_library(tensorops_emulated_device STATIC emulated_device.cc)
target_link_libraries(tensorops_emulated_device PUBLIC tensorops_calibration)
# Kernels read bytes as whatever suits them, as nvcc allows.
target_compile_options(tensorops_emulated_device PRIVATE -fno-strict-aliasing)

add_library(tensorops_cuda_emulated STATIC open_emulated.cc)
target_link_libraries(tensorops_cuda_emulated PUBLIC tensorops_emulated_device)

tensorops_test(offload_test
  SOURCES kernels_test.cc offload_test.cc
  LIBRARIES tensorops_cuda tensorops_emulated_device)

# The server again, linked from the same objects, as a build without CUDA has it and with an emulated
# GPU. The library that comes first gives it its OpenDevice. tests/python/test_device.py runs them.
foreach(variant absent emulated)
  add_executable(server_cuda_${variant} $<TARGET_OBJECTS:tensorops-server>)
  target_link_libraries(server_cuda_${variant}
    PRIVATE tensorops_cuda_${variant} $<TARGET_PROPERTY:tensorops-server,LINK_LIBRARIES>)
  set_target_properties(server_cuda_${variant}
    PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
