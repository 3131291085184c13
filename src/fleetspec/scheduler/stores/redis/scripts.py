"""Lua scripts, which the server runs atomically."""

# ARGV: the size limit of a value, and whether to return payloads. The script returns one row for
# each key, and stops early once the reply is large. Digests come from the values, because DUMP
# varies with a value's history and the server's version. `persistent` omits expiring hash fields.
READ = """
local sha, rows, size = redis.sha1hex, {}, 0

local function digest(items, unordered)
  local sums = {}
  for i, item in ipairs(items) do sums[i] = sha(item) end
  if unordered then table.sort(sums) end
  return sha(table.concat(sums))
end

local function read_hash(key)
  local flat, all, persistent, expiries = redis.call('HGETALL', key), {}, {}, true
  for i = 1, #flat, 2 do
    local item = #flat[i] .. ':' .. flat[i] .. flat[i + 1]
    local expiry = expiries and redis.pcall('HPEXPIRETIME', key, 'FIELDS', 1, flat[i])
    expiries = expiries and not expiry.err
    all[#all + 1] = item
    if not expiries or expiry[1] < 0 then persistent[#persistent + 1] = item end
  end
  return flat, digest(all, true), #persistent > 0 and digest(persistent, true) or ''
end

local function read(key, kind)
  local items = {}
  if kind == 'hash' then return read_hash(key)
  elseif kind == 'string' then items = {redis.call('GET', key)}
  elseif kind == 'list' then items = redis.call('LRANGE', key, 0, -1)
  elseif kind == 'set' then items = redis.call('SMEMBERS', key)
  elseif kind == 'ReJSON-RL' then items = {redis.call('JSON.GET', key)}
  elseif kind == 'zset' then
    items = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
    for i = 2, #items, 2 do items[i] = string.format('%.17g', tonumber(items[i])) end
  elseif kind == 'stream' then
    for i, entry in ipairs(redis.call('XRANGE', key, '-', '+')) do
      items[i] = cjson.encode(entry)
    end
  end
  local sum = digest(items, kind == 'set')
  return items, sum, sum
end

for n, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key).ok
  local used = redis.call('MEMORY', 'USAGE', key) or 0
  if kind == 'none' then rows[n] = ''
  elseif used > tonumber(ARGV[1]) then rows[n] = 'large'
  else
    local items, whole, persistent = read(key, kind)
    local shown, payload = {}, ''
    if ARGV[2] == '1' then
      payload = redis.call('DUMP', key)
      -- The end of a list or stream is where it grows.
      local first = (kind == 'list' or kind == 'stream') and math.max(#items - 7, 1) or 1
      if first > 1 then shown[1] = '(' .. first - 1 .. ' more)' end
      for i = first, math.min(#items, first + 7) do shown[#shown + 1] = items[i]:sub(1, 200) end
    end
    -- Lua's numbers are exact up to there. One string is much quicker to parse than six.
    local expiry = string.format('%.0f', math.min(redis.call('PEXPIRETIME', key), 2 ^ 53))
    local preview = table.concat(shown, ' ')
    rows[n] = table.concat({kind, expiry, whole, persistent, #preview, preview .. payload}, ' ')
    size = size + used
    if size > 4194304 then break end
  end
end
return rows
"""

# KEYS: the hash of staged names, the set of live keys, the staged token's key and the live token's.
# ARGV: the staged prefix, the live prefix and the token. Redis does not roll back a failed script,
# so this one checks everything first. The hash maps each name to its expiry: -1 means none, and 0
# means a hash whose fields all expire, which may therefore be gone already.
SWITCH = """
local staged = redis.call('HGETALL', KEYS[1])
if redis.call('GET', KEYS[3]) ~= ARGV[3] .. ' ' .. #staged / 2 then return 0 end
for i = 1, #staged, 2 do
  if staged[i + 1] ~= '0' and redis.call('EXISTS', ARGV[1] .. staged[i]) == 0 then return 0 end
end
local live = redis.call('SMEMBERS', KEYS[2])
redis.call('UNLINK', KEYS[1], KEYS[2], KEYS[3])
for _, key in ipairs(live) do redis.call('UNLINK', key) end
for i = 1, #staged, 2 do
  local source, target = ARGV[1] .. staged[i], ARGV[2] .. staged[i]
  if redis.call('EXISTS', source) == 1 then
    redis.call('RENAME', source, target)
    if tonumber(staged[i + 1]) > 0 then redis.call('PEXPIREAT', target, staged[i + 1]) end
  end
end
redis.call('SET', KEYS[4], ARGV[3])
return 1
"""
