add_library(tensorops_ops STATIC
  bucketize.cc
  dedup.cc
  random_stream.cc
  shuffle.cc
  tuple_mask.cc)
target_link_libraries(tensorops_ops PUBLIC tensorops_offload)
