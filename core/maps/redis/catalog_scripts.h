#pragma once

#include <string_view>

// The Lua scripts by which Catalog reads and changes its hash in Redis.
namespace tensorops::redis::catalog_scripts {

// Like HGETALL, but only for the format, the stamp and fields that match the first argument, and
// without the fields that follow it. Definitions are too large to be read again and again.
inline constexpr std::string_view kRead = R"(
local known, found = {}, {}
for i = 2, #ARGV do known[ARGV[i]] = true end
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  if field == 'format' or field == 'pipelines' or (field:find(ARGV[1]) and not known[field]) then
    found[#found + 1] = field
    found[#found + 1] = redis.call('HGET', KEYS[1], field)
  end
end
return found
)";

// Every script takes the format that its writes need and the length of a lease first, and gives the
// stored format and a result. Script() defines `newest` and `staged_for`. All leases go by this one
// node's clock.
inline constexpr std::string_view kPrelude = R"(
local catalog = KEYS[1]
local format = redis.call('HGET', catalog, 'format')
local stored = tonumber(format or 1)
if not stored or stored < 1 or stored > newest then return {format, false} end
local version = math.max(stored, tonumber(ARGV[1]))
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A script that starts with a deletion may write even past maxmemory, and it takes a write to
-- delete a map.
local function allow_past_maxmemory() redis.call('HDEL', catalog, '') end
local function put(field, value) redis.call('HSET', catalog, field, value, 'format', version) end
local function expiry(id) return tonumber(redis.call('HGET', catalog, 'lease:' .. id)) or 0 end
local function renew(id) put('lease:' .. id, math.max(expiry(id), now + ARGV[2])) end
local function next_lsn(token)
  return struct.pack('<I8', struct.unpack('<I8', redis.call('HGET', catalog, 'head')) + 1) .. token
end
-- Each entry counts for more than its length, which also bounds their number.
local function append(lsn, before, body)
  redis.call('XADD', KEYS[2], string.format('%d-0', (struct.unpack('<I8', lsn))),
             'links', lsn .. redis.call('HGET', catalog, 'head') .. before, 'body', body)
  redis.call('HSET', catalog, 'head', lsn)
  redis.call('HINCRBY', catalog, 'era_bytes', 512 + #before + #body)
end
)";

// A write that changes nothing, and gives WAIT something to wait for.
inline constexpr std::string_view kTouch = R"(
allow_past_maxmemory()
put('format', version)
return {format, 'done'}
)";

// Takes the most maps allowed, a receipt, a Notice and a token, then triples of a field, the value
// that it must have and its next value, with '' for none. Gives 'done', the receipt of the
// change before, the revision and the log's head; 'full'; 'log' if it needs that key; or the field
// that has another value. The receipt is an id, whose lease shows that the script has run, so that
// it can be sent again.
inline constexpr std::string_view kApply = R"(
allow_past_maxmemory()
local head = redis.call('HGET', catalog, 'head')
if expiry(ARGV[4]) > 0 then
  renew(ARGV[4])
  return {format, 'done', false, redis.call('HINCRBY', catalog, 'revision', 0), head}
end
local noticed = ARGV[5] == '1' and head
if noticed and not KEYS[2] then return {format, 'log'} end
local added = 0
for i = 7, #ARGV, 3 do
  local field, old, new = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if old ~= '*' and (redis.call('HGET', catalog, field) or '') ~= old then
    return {format, field}
  end
  if field:find('^map:') then added = added + (old == '' and 1 or 0) - (new == '' and 1 or 0) end
end
local maps = (redis.call('HGET', catalog, 'maps') or 0) + added
if added > 0 and maps > tonumber(ARGV[3]) then return {format, 'full'} end
if noticed then
  head = next_lsn(ARGV[6])
  append(head, '', '\0')
end
put('maps', maps)
renew(ARGV[4])
for i = 7, #ARGV, 3 do
  local field, old, new = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local id = field:match('^unnamed:(.*)')
  if id and old:find('^staged ') then redis.call('HDEL', catalog, 'lease:' .. id) end
  if new == '' then
    redis.call('HDEL', catalog, field)
  else
    put(field, new)
    if id and new:find('^staged ') then
      put('lease:' .. id, now + staged_for)
    elseif id then
      renew(id)
    end
  end
end
local last_change = redis.call('HGET', catalog, 'change')
put('change', ARGV[4])
return {format, 'done', last_change, redis.call('HINCRBY', catalog, 'revision', 1), head}
)";

// Takes the task, the server and the length of its lease. The prefix 'turn:' is part of the layout.
inline constexpr std::string_view kTryLease = R"(
local field = 'turn:' .. ARGV[3]
local ends, server = (redis.call('HGET', catalog, field) or '0 0'):match('^(%d+) (%d+)$')
-- A lease that is far too long was taken before this node's clock was set back.
local left = tonumber(ends) - now
local taken = server ~= ARGV[4] and left > 0 and left <= 2 * ARGV[5]
if not format or taken then return {format, false} end
allow_past_maxmemory()
put(field, string.format('%d %s', now + ARGV[5], ARGV[4]))
return {format, now}
)";

// Takes the ids whose leases to renew, and gives those that it has condemned.
inline constexpr std::string_view kSweep = R"(
allow_past_maxmemory()
for i = 3, #ARGV do renew(ARGV[i]) end
local condemned = {}
for _, field in ipairs(redis.call('HKEYS', catalog)) do
  local kind, id = field:match('^(%a+):(%d+)$')
  if kind == 'lease' and expiry(id) <= now then
    redis.call('HDEL', catalog, field)
  elseif kind == 'turn' and tonumber(redis.call('HGET', catalog, field):match('^%d+')) <= now then
    redis.call('HDEL', catalog, field)
  elseif kind == 'unnamed' and expiry(id) <= now then
    if redis.call('HGET', catalog, field):find('^staged ') then
      redis.call('HDEL', catalog, 'change')
    end
    put(field, 'condemned')
    condemned[#condemned + 1] = id
  end
end
return {format, condemned}
)";

}  // namespace tensorops::redis::catalog_scripts
