#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/offload/offload.h"
#include "core/runtime/thread_pool.h"
#include "server/config/config.h"

namespace tensorops::server {

// What --device asks for, checked against the CPU and ready to serve. Only `cuda` can fail.
absl::StatusOr<std::unique_ptr<offload::Offload>> OpenDevice(const Config& config,
                                                             ThreadPool& compute);

}  // namespace tensorops::server
