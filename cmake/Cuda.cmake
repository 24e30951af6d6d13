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
  # Machine code from Turing on, and PTX, which the driver compiles for other GPUs.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(choose_architectures ON)
  endif()
  enable_language(CUDA)
  if(choose_architectures)
    set(architectures 75-real 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      # Blackwell. Its two families do not run each other's code.
      list(APPEND architectures 100-real 120)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPUs to compile for" FORCE)
  endif()
endif()
