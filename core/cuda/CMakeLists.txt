# Each library defines cuda::OpenDevice, and a program links one. The first is always built, so that
# one build tree checks both.
add_library(tensorops_cuda_absent STATIC open_absent.cc)
target_link_libraries(tensorops_cuda_absent PUBLIC tensorops_tensor)

if(NOT TENSOROPS_HAS_CUDA)
  add_library(tensorops_cuda ALIAS tensorops_cuda_absent)
  return()
endif()

add_library(tensorops_cuda STATIC enqueue.cu open.cc)
# Not through FindCUDAToolkit, which in CMake 3.25 fails on a toolkit that has no nvToolsExt.
target_include_directories(tensorops_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(tensorops_cuda PUBLIC tensorops_tensor)
set_target_properties(tensorops_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static UNITY_BUILD OFF)
if(TENSOROPS_WERROR)
  target_compile_options(tensorops_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()
