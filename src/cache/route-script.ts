import { defineScript, NOW_MS } from '../redis/script';

export const MAX_ROUTES = 256;
const ROUTE_TTL_MS = 60_000;
/** A route is extended only by more than this, so that an id which stays hot does not change the revision each time. */
const LEAST_EXTENSION_MS = 10_000;
/** How long the read counts, and a table with no routes, outlast the last report. */
const IDLE_TTL_MS = 5000;

/**
 * The route table is a hash. A route's field is '=' and the id, and its value is JSON. Two more fields have the
 * `second` of the last report, and the `revision`, which changes when a reader would route differently.
 *
 * `warm` makes or extends a route, and notes that its id is in demand. It gives nil if the table is full.
 */
const TABLE = `
local routes, counting, counted = KEYS[1], KEYS[2], KEYS[3]
local threshold, mostReplicas, coolStep = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local report = cjson.decode(ARGV[4])
local knownRevision = ARGV[5]
local now = nowMs(routes)
local lastSecond, revision = unpack(redis.call('HMGET', routes, 'second', 'revision'))
local keptUntil = now + ${IDLE_TTL_MS}
local isRevised = not revision

local function find(id)
  local text = redis.call('HGET', routes, '=' .. id)
  return text and cjson.decode(text)
end
local function save(id, route)
  redis.call('HSET', routes, '=' .. id, cjson.encode(route))
  keptUntil = math.max(keptUntil, route['until'])
end
local function warm(id, route, replicas, till, leastExtension)
  if not route and redis.call('HLEN', routes) >= ${MAX_ROUTES} + 2 then return end
  route = route or { ['until'] = 0 }
  if route.replicas ~= replicas or till > route['until'] + leastExtension then
    route['until'] = math.max(route['until'], till)
    isRevised = true
  end
  route.replicas = replicas
  route.warmAt = now
  save(id, route)
  return route
end`;

/** The first report of each second starts a new count, and takes replicas from the routes that have cooled. */
const START_SECOND = `
local function cool(id)
  local route = find(id)
  local steps = math.floor((now - math.max(route.warmAt, route.pinnedUntil or 0)) / coolStep)
  if route['until'] <= now or (steps > 0 and steps >= route.replicas) then
    redis.call('HDEL', routes, '=' .. id)
    isRevised = true
  elseif steps > 0 then
    route.replicas = route.replicas - steps
    route.warmAt = now
    save(id, route)
    isRevised = true
  end
end
local second = math.floor(now / 1000)
local secondsPassed = second - tonumber(lastSecond or 0)
if secondsPassed ~= 0 then
  redis.call('UNLINK', counted)
  if secondsPassed == 1 and redis.call('EXISTS', counting) == 1 then redis.call('RENAME', counting, counted) end
  redis.call('UNLINK', counting)
  redis.call('HSET', routes, 'second', second)
  for _, field in ipairs(redis.call('HKEYS', routes)) do
    if string.sub(field, 1, 1) == '=' then cool(string.sub(field, 2)) end
  end
end`;

/**
 * Adds the report's reads to the counts. An id's rate is over a sliding second: this second's reads, and a share of the
 * last one's. An id that reaches the threshold gets all its replicas. One that reaches half of it keeps the replicas
 * that it has.
 */
const ADD_READS = `
for _, read in ipairs(report.reads) do
  local id, count = unpack(read)
  local inThisSecond = redis.call('ZINCRBY', counting, count, id)
  local inLastSecond = redis.call('ZSCORE', counted, id) or 0
  local rate = inThisSecond + inLastSecond * (1 - now % 1000 / 1000)
  local route = rate >= threshold / 2 and find(id)
  if mostReplicas > 0 and rate >= threshold then
    warm(id, route, mostReplicas, now + ${ROUTE_TTL_MS}, ${LEAST_EXTENSION_MS})
  elseif route then
    warm(id, route, route.replicas, now + ${ROUTE_TTL_MS}, ${LEAST_EXTENSION_MS})
  end
end
redis.call('PEXPIRE', counting, ${IDLE_TTL_MS})`;

/** Adds the report's hits and misses on each replica to its route, for `HotCache.audit`. */
const ADD_USAGE = `
for _, used in ipairs(report.usage) do
  local id, slot, hits, misses = unpack(used)
  local route = find(id)
  if route then
    route.usage = route.usage or {}
    local before = route.usage[tostring(slot)] or { 0, 0 }
    route.usage[tostring(slot)] = { before[1] + hits, before[2] + misses }
    save(id, route)
  end
end`;

const APPLY_PIN = `
if report.pin then
  local id, forMs = unpack(report.pin)
  local route = find(id)
  if forMs > 0 then route = warm(id, route, mostReplicas, now + forMs, 0) end
  if route then
    route.pinnedUntil = now + forMs
    save(id, route)
  end
end`;

const REPLY = `
if isRevised then
  revision = string.format('%.0f', math.max(now * 1000, tonumber(revision or 0) + 1))
  redis.call('HSET', routes, 'revision', revision)
end
if redis.call('PEXPIRETIME', routes) < keptUntil then
  redis.call('PEXPIREAT', routes, string.format('%.0f', keptUntil))
end
return { now, revision, revision ~= knownRevision and redis.call('HGETALL', routes) }`;

/**
 * Adds one process's counts to those of all processes, and updates the routes from them.
 *
 * KEYS: 1 the route table, 2 this second's reads, 3 the last second's reads.
 * ARGV: 1 `hotThreshold`, 2 the most replicas, 3 `coolStepMs`, 4 the report as JSON, 5 the caller's revision.
 * Reply: the time, the revision, and the table's fields and values, or nil if the caller has this revision.
 */
export const exchange = defineScript(
  'frees',
  NOW_MS,
  TABLE,
  START_SECOND,
  ADD_READS,
  ADD_USAGE,
  APPLY_PIN,
  REPLY,
);
