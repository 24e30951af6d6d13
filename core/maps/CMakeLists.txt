# Each folder uses only those above it:
#   rows/   keys and values as bytes, and the codec between those and tensors
#   .       what every store provides and records, and the calls on a map
#   table/  the hash table
#   local/  the store that serves from such tables, and its journal's interface
#   disk/   that journal, in RocksDB
#   redis/  the store in Redis, which needs only the first three and the client in core/redis
#   mirror/ that store, with copies of some of its maps in local ones
tensorops_sources(sources . local rows table)
add_library(tensorops_maps STATIC ${sources})
target_link_libraries(tensorops_maps PUBLIC tensorops_runtime nlohmann_json::nlohmann_json
  absl::flat_hash_map absl::flat_hash_set PRIVATE tensorops_cpu absl::hash spdlog::spdlog)

tensorops_sources(sources disk)
add_library(tensorops_disk STATIC ${sources})
target_link_libraries(tensorops_disk
  PUBLIC tensorops_maps RocksDB::rocksdb-shared
  PRIVATE spdlog::spdlog)

tensorops_sources(sources redis)
add_library(tensorops_redis STATIC ${sources})
target_link_libraries(tensorops_redis PUBLIC tensorops_maps tensorops_redis_client)

tensorops_sources(sources mirror)
add_library(tensorops_mirror STATIC ${sources})
target_link_libraries(tensorops_mirror PUBLIC tensorops_redis PRIVATE spdlog::spdlog)
