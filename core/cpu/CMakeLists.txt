# The kernels. Highway compiles each for several instruction sets and picks one at run time.
add_library(tensorops_cpu STATIC
  boundary_index.cc
  bucketize.cc
  float_keys.cc
  gather.cc
  random.cc
  row_sums.cc
  swap.cc
  target.cc)
# Highway has each file include itself.
set_target_properties(tensorops_cpu PROPERTIES UNITY_BUILD OFF)
target_include_directories(tensorops_cpu PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tensorops_cpu PRIVATE hwy::hwy)
target_compile_options(tensorops_cpu PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O3>)
