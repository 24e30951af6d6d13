# A client for Redis, standalone or cluster. It knows nothing of what the keys hold.
tensorops_sources(sources .)
add_library(tensorops_redis_client STATIC ${sources})
target_link_libraries(tensorops_redis_client PUBLIC tensorops_runtime OpenSSL::SSL PkgConfig::hiredis)
