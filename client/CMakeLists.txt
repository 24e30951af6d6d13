add_subdirectory(cpp)
# Its name in the installed package, so that both ways of using it read alike.
add_library(tensorops::client ALIAS tensorops_client)

if(TENSOROPS_PROGRAMS)
  add_subdirectory(cli)
  add_subdirectory(load)
endif()
