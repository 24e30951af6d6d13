# Two components: `programs`, and `development`, which is what find_package(tensorops) finds.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(TENSOROPS_PROGRAMS)
  # Libraries outside the system's directories are still found once installed.
  set_target_properties(tensorops-server tensorops_cli tensorops_parquet PROPERTIES
    INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH "$ORIGIN/../lib/tensorops")
  install(TARGETS tensorops_parquet LIBRARY DESTINATION lib/tensorops COMPONENT programs)
  install(TARGETS tensorops-server tensorops_cli COMPONENT programs)
  if(TENSOROPS_TOOLCHAIN)
    # The pinned libraries are in the checkout, so the programs take copies with them.
    install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND /usr/bin/python3 \"${PROJECT_SOURCE_DIR}/scripts/lib/bundle.py\"
              \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" tensorops-server tensorops)"
      COMPONENT programs)
  endif()
  # These two are compiled in, so no package that the programs depend on brings their licences.
  install(FILES ${FARMHASH_INCLUDE_DIR}/../share/doc/libfarmhash-dev/copyright TYPE DOC
          RENAME farmhash.copyright COMPONENT programs OPTIONAL)
  install(FILES ${SIPHASH_INCLUDE_DIR}/../share/doc/libhighwayhash-dev/copyright TYPE DOC
          RENAME highwayhash.copyright COMPONENT programs OPTIONAL)
endif()

# The client is a static library, so those that it is made of go with it.
foreach(part client grpc_bridge wire proto tensor)
  set_target_properties(tensorops_${part} PROPERTIES EXPORT_NAME ${part})
  install(TARGETS tensorops_${part} EXPORT tensoropsTargets COMPONENT development
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(DIRECTORY include/tensorops TYPE INCLUDE COMPONENT development)
install(DIRECTORY proto/tensorops TYPE INCLUDE COMPONENT development)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/tensorops)
# A project that asks for an earlier release gets this one, whose API extends it.
write_basic_package_version_file(tensoropsConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT tensoropsTargets NAMESPACE tensorops:: DESTINATION ${package_directory}
        COMPONENT development)
math(EXPR next_grpc_minor "${gRPC_VERSION_MINOR} + 1")
configure_file(cmake/tensoropsConfig.cmake.in tensoropsConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensoropsConfig.cmake
              ${PROJECT_BINARY_DIR}/tensoropsConfigVersion.cmake
        DESTINATION ${package_directory} COMPONENT development)
