# A CMake toolchain file for the compiler and libraries that the scripts install in build/toolchain.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
set(TENSOROPS_TOOLCHAIN ${checkout}/build/toolchain)
set(environment ${TENSOROPS_TOOLCHAIN}/env)
execute_process(COMMAND uname -m OUTPUT_VARIABLE machine OUTPUT_STRIP_TRAILING_WHITESPACE)

# None of the system's libraries may be found in their place.
set(CMAKE_PREFIX_PATH ${environment} ${TENSOROPS_TOOLCHAIN}/debian/usr ${TENSOROPS_TOOLCHAIN}/arrow)
set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local /)
set(CMAKE_LIBRARY_ARCHITECTURE ${machine}-linux-gnu)
set(CMAKE_MAKE_PROGRAM ${environment}/bin/ninja CACHE FILEPATH "")
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${TENSOROPS_TOOLCHAIN}/debian/usr/include)
# With no absolute path in its objects, a checkout can use another's compiler cache.
set(CMAKE_CXX_FLAGS_INIT "-ffile-prefix-map=${checkout}=.")
# CMake's own search path would have an empty entry, which means the current directory.
set(CMAKE_SKIP_RPATH ON)
set(libraries ${environment}/lib:${TENSOROPS_TOOLCHAIN}/debian/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
set(CMAKE_EXE_LINKER_FLAGS_INIT "-L${environment}/lib -Wl,--disable-new-dtags,-rpath,${libraries}")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "${CMAKE_EXE_LINKER_FLAGS_INIT}:${TENSOROPS_TOOLCHAIN}/arrow/lib")

if(CMAKE_CXX_COMPILER MATCHES "clang")
  # Clang has to be told what the pinned GCC knows by itself.
  file(GLOB gcc ${environment}/lib/gcc/*/*)
  set(sysroot ${environment}/${machine}-conda-linux-gnu/sysroot)
  string(APPEND CMAKE_CXX_FLAGS_INIT " --gcc-install-dir=${gcc} --sysroot=${sysroot}")
  # Later releases of Clang mangle some templates' names differently from the libraries' compiler.
  string(APPEND CMAKE_CXX_FLAGS_INIT " -fclang-abi-compat=17")
  list(APPEND CMAKE_PREFIX_PATH ${sysroot}/usr)
  list(APPEND CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${environment}/include)
else()
  set(CMAKE_C_COMPILER ${environment}/bin/cc)
  set(CMAKE_CXX_COMPILER ${environment}/bin/c++)
  set(CMAKE_CUDA_HOST_COMPILER ${environment}/bin/c++)
  # conda-forge's Abseil lacks a function that its headers call unless NDEBUG is defined.
  string(APPEND CMAKE_CXX_FLAGS_INIT " -DNDEBUG")
endif()
