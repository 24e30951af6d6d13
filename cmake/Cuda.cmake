# Decides whether the CUDA kernels are built, and sets TENSOROPS_HAS_CUDA.

set(TENSOROPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set_property(CACHE TENSOROPS_CUDA PROPERTY STRINGS AUTO ON OFF)

if(NOT TENSOROPS_CUDA STREQUAL "AUTO")
  set(TENSOROPS_HAS_CUDA ${TENSOROPS_CUDA})
elseif(TENSOROPS_SANITIZE OR TENSOROPS_FUZZ)
  # nvcc does not take their flags.
  set(TENSOROPS_HAS_CUDA OFF)
else()
  # This compiles a program, so an nvcc that refuses the system's compiler counts as none.
  include(CheckLanguage)
  check_language(CUDA)
  set(TENSOROPS_HAS_CUDA ${CMAKE_CUDA_COMPILER})
endif()

if(TENSOROPS_HAS_CUDA)
  # Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for")
  enable_language(CUDA)
endif()
