# Loaded by kernels/ours.py, so that our ops and TensorFlow's run in one process.
add_library(tensorops_bench_bridge MODULE kernels/bridge.cc)
target_link_libraries(tensorops_bench_bridge PRIVATE tensorops_maps tensorops_ops)
# TensorFlow brings its own Abseil, and no symbol of ours may stand in for one of its.
target_link_options(tensorops_bench_bridge PRIVATE LINKER:-Bsymbolic LINKER:--exclude-libs,ALL)

add_subdirectory(gpu)
add_subdirectory(cpp_caller)
add_subdirectory(redis)
add_subdirectory(wire)
