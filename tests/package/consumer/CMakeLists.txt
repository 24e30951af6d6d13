# A user's project. It takes the client library from the git URL in REPOSITORY, or else from an
# installed copy.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(tensorops GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(tensorops)
else()
  # A project that was written for an earlier release has to find this one.
  find_package(tensorops 0.1 REQUIRED)
endif()

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE tensorops::client)
