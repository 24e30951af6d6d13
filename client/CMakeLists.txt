add_subdirectory(cpp)
