# Language, warnings and sanitizers for every target of the project.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Each target is one translation unit: for files as small as ours, that is far less work.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Sets `variable` to the .cc files of the given folders: a target is made of whole folders.
function(tensorops_sources variable)
  list(TRANSFORM ARGN APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  list(TRANSFORM files REPLACE "^\\./" "")
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# -O3 doubles the compile time, and pays only in the kernels, which ask for it themselves.
# No file of a program may ask for -O0: the linker could give its copies of inline functions, such
# as std::string's, to all the rest.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Without the last flag, position-independent code would keep calls from being inlined.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-semantic-interposition>"
                    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety>")
# Results are exact, so the compiler must not fuse a product with a sum.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
# GCC reports these inside the standard library and Abseil, on correct code.
add_compile_options(
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict;-Wno-maybe-uninitialized;-Wno-stringop-overflow>")
# In a unity build, GCC takes each source for a header.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
if(TENSOROPS_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

if(TENSOROPS_SANITIZE)
  add_compile_options(-fsanitize=${TENSOROPS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TENSOROPS_SANITIZE})
endif()
if(TENSOROPS_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
