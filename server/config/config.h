#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "core/base/bytes.h"
#include "server/config/needs.h"

namespace tensorops::server {

using Seconds = std::chrono::duration<double>;

struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string client_ca;
};

// One member for each flag. docs/configuration.md describes them.
struct Config {
  // What MapStore::remote() will say, for those who must know before the store is open.
  bool has_remote_store() const {
    return store.starts_with("redis:") || store.starts_with("rediss:");
  }

  bool serves_http() const { return http_listen != "off"; }

  std::string listen = "127.0.0.1:50051";
  std::string http_listen = "off";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string address_file;
  int parent_pid = 0;
  std::string store = "dir:tensorops-data";
  bool sync_writes = true;
  std::string redis_password_file;
  std::string redis_ca_cert;
  std::string redis_client_cert;
  std::string redis_client_key;
  bool redis_allow_volatile = false;
  Seconds redis_timeout{5};
  std::vector<std::string> redis_mirror;
  Seconds redis_max_staleness{1};
  std::string pipelines;
  std::string shared_memory_prefix;
  size_t threads = 1;
  std::string device = "cpu";

  size_t max_message_bytes = 256 * kMiB;
  size_t max_inflight_bytes = 1025 * kMiB;
  size_t max_inflight_calls = 1024;
  size_t max_bulk_calls = 16;
  size_t max_map_bytes = 1024 * kMiB;
  size_t item_cache_bytes = 128 * kMiB;
  size_t max_maps = 1024;
  size_t max_pipeline_versions = 16;
  size_t max_shared_regions = 256;
  size_t max_shared_bytes = 4096 * kMiB;
  size_t max_device_bytes = 1024 * kMiB;

  Seconds stall_timeout{60};
  Seconds staged_timeout{900};
  Seconds max_connection_age{300};
  Seconds drain_delay{5};
  Seconds drain_timeout{20};

  TlsFiles tls;
  std::string tokens;
  Role client_cert_role = Role::kReadOnly;
  bool allow_anonymous = false;
  bool allow_plaintext_tokens = false;

  // Zero for none.
  Seconds slow_call_threshold{0};
  std::string log_format = "text";
  std::string log_level = "info";
};

}  // namespace tensorops::server
