#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/maps/reader.h"
#include "core/maps/redis/redis_map.h"

// Readings whose lookups are held to the states that the catalogue gave for their maps at one
// moment. They are as MapReader describes, and making one costs no exchange.
namespace tensorops::redis {

std::unique_ptr<MapReading> NewNamesReading(const RedisMap::Host& host,
                                            std::span<const std::string> names);
std::unique_ptr<MapReading> NewVersionReading(const RedisMap::Host& host, std::string_view name,
                                              int64_t number);

}  // namespace tensorops::redis
