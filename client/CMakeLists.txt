add_subdirectory(cpp)
# Its name in the installed package, so that both ways of using it read alike.
add_library(tensorops::client ALIAS tensorops_client)

if(TENSOROPS_PROGRAMS)
  # Each uses only those above it.
  add_subdirectory(io)
  add_subdirectory(parquet)
  add_subdirectory(formats)
  add_subdirectory(load)
  add_subdirectory(cli)
  if(TENSOROPS_PYTHON_PREFIX)
    add_subdirectory(native)
  endif()
endif()
