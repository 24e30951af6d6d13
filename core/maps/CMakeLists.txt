# Each folder uses only those above it:
#   rows/   keys and values as bytes, and the codec between those and tensors
#   .       what every store provides and records, and the calls on a map
#   table/  the hash table
#   local/  the store that serves from such tables, and its journal's interface
#   disk/   that journal, in RocksDB
#   redis/  the store in Redis, which needs only the first two
add_library(tensorops_maps STATIC
  map_ops.cc
  map_record.cc
  map_rules.cc
  pooling.cc
  store.cc
  local/fold_scheduler.cc
  local/journal.cc
  local/local_map.cc
  local/local_store.cc
  rows/row_codec.cc
  rows/row_encoding.cc
  rows/rows.cc
  table/row_index.cc
  table/row_page.cc
  table/table.cc
  table/table_snapshot.cc)
target_link_libraries(tensorops_maps PUBLIC tensorops_runtime nlohmann_json::nlohmann_json
  PRIVATE tensorops_cpu absl::hash spdlog::spdlog)

add_library(tensorops_disk STATIC
  disk/base_files.cc
  disk/database.cc
  disk/directory.cc
  disk/disk_journal.cc
  disk/files.cc
  disk/record_runs.cc
  disk/records.cc
  disk/salvage.cc
  disk/volume.cc
  disk/write_ahead_log.cc)
target_link_libraries(tensorops_disk
  PUBLIC tensorops_maps RocksDB::rocksdb-shared
  PRIVATE spdlog::spdlog)

add_library(tensorops_redis STATIC
  redis/address.cc
  redis/catalog.cc
  redis/cluster.cc
  redis/connection.cc
  redis/layout.cc
  redis/monitor.cc
  redis/node.cc
  redis/reclaimer.cc
  redis/redis_map.cc
  redis/redis_store.cc
  redis/replicas.cc
  redis/shards.cc
  redis/waiting.cc)
target_link_libraries(tensorops_redis PUBLIC tensorops_maps PkgConfig::hiredis)
