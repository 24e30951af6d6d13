# A Debian package of one component of Install.cmake. The programs carry the pinned libraries. The
# client library has to fit Debian's, so it is packaged from a build without the programs.

if(TENSOROPS_PROGRAMS)
  set(CPACK_COMPONENTS_ALL programs)
else()
  set(CPACK_COMPONENTS_ALL development)
endif()
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "tensorops maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "gRPC service for the feature work of ranking models")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)

set(CPACK_DEBIAN_PROGRAMS_PACKAGE_NAME tensorops)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PROGRAMS_DESCRIPTION "The server, and the command that calls and load-tests it.")
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_DEPENDS "libc6 (>= 2.36)")
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_RECOMMENDS ca-certificates)

set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_NAME libtensorops-dev)
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEVELOPMENT_DESCRIPTION
    "The C++ client library, its headers and CMake package, and the .proto files.")
# Debian's gRPC package for CMake does not load without the compiler plugins.
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_DEPENDS
    "libabsl-dev, libfmt-dev, libgrpc++-dev, libprotobuf-dev, protobuf-compiler-grpc")

include(CPack)
