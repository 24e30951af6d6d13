# Defines tensorops::client.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl CONFIG)
find_dependency(fmt CONFIG)
find_dependency(gRPC CONFIG)
if(NOT TARGET protobuf::libprotobuf)
  find_dependency(Protobuf)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/tensoropsTargets.cmake)
