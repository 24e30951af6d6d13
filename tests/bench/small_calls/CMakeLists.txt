# A project of its own, so that scripts/bench can build it on any release's library.
cmake_minimum_required(VERSION 3.25)
project(small_calls LANGUAGES CXX)
set(CMAKE_BUILD_TYPE Release)

find_package(tensorops REQUIRED)
add_executable(caller caller.cc)
target_link_libraries(caller PRIVATE tensorops::client absl::synchronization)
