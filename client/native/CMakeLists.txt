# The module tensorops._native. It is loadable only once scripts/lib/isolate.py has been over it.

set(Python_EXECUTABLE ${TENSOROPS_PYTHON_PREFIX}/bin/python)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
include(${Python_SITELIB}/nanobind/cmake/nanobind-config.cmake)

tensorops_sources(sources .)
nanobind_add_module(tensorops_native NB_DOMAIN tensorops NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
set_target_properties(tensorops_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(tensorops_native PRIVATE tensorops_commands Python::NumPy)
