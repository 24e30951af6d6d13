add_library(tensorops_maps STATIC
  cell_codec.cc
  fold_scheduler.cc
  journal.cc
  local_map.cc
  local_store.cc
  map_ops.cc
  map_rules.cc
  row_index.cc
  row_page.cc
  pooling.cc
  rows.cc
  store.cc
  table.cc
  table_snapshot.cc)
target_link_libraries(tensorops_maps PUBLIC tensorops_runtime PRIVATE tensorops_cpu absl::hash spdlog::spdlog)

add_library(tensorops_disk STATIC
  disk/base_files.cc
  disk/database.cc
  disk/directory.cc
  disk/disk_journal.cc
  disk/files.cc
  disk/ranges.cc
  disk/records.cc
  disk/salvage.cc
  disk/volume.cc
  disk/write_ahead_log.cc)
target_link_libraries(tensorops_disk
  PUBLIC tensorops_maps RocksDB::rocksdb-shared
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)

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
