# The ops call the offload layer, whose start-up checks call the ops, so they are one library.
add_library(tensorops_ops STATIC
  bucketize.cc
  copy.cc
  dedup.cc
  random_stream.cc
  shuffle.cc
  tuple_mask.cc
  ../offload/jobs.cc
  ../offload/offload.cc
  ../offload/search_trees.cc
  ../offload/startup.cc
  ../offload/transfer.cc
  ../offload/trials.cc)
target_link_libraries(tensorops_ops PUBLIC tensorops_cpu tensorops_runtime)
