import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { defineScript, NOW_MS } from '../redis/script';
import type { CacheKeys } from './cache-keys';
import type { Guard } from './guard';
import type { Tuning } from './options';

export const ROUTE_TTL_MS = 60_000;
export const MAX_ROUTES = 256;
const REPORT_WAIT_MS = 1000;

export interface Route {
  readonly replicas: number;
  /** Epoch milliseconds, on the server's clock. */
  readonly until: number;
  readonly pinnedUntil?: number;
  /** Hits and misses over all processes, by slot. */
  readonly usage?: Record<string, [hits: number, misses: number]>;
}

export interface Report {
  readonly reads: [id: string, count: number][];
  readonly usage: [id: string, slot: number, hits: number, misses: number][];
  /** A duration of 0 ends the pin. */
  readonly pin?: [id: string, forMs: number];
}

/**
 * Adds one process's counts to the fleet's, updates the routes from them, and answers with the routes.
 * KEYS: routes, this second's reads, the last second's.
 * ARGV: threshold, the most replicas, the cooling step, the report as JSON.
 * Reply: the time, then each id and its route.
 *
 * A route's field is '=' and the id; the field 'second' says which second is being counted.
 */
const exchange = defineScript(
  'frees',
  NOW_MS,
  `local table_, counting, counted, now = KEYS[1], KEYS[2], KEYS[3], nowMs()
local threshold, most, coolStep, report = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), cjson.decode(ARGV[4])
local second, last = math.floor(now / 1000), tonumber(redis.call('HGET', table_, 'second') or 0)
if second ~= last then
  redis.call('UNLINK', counted)
  if second == last + 1 and redis.call('EXISTS', counting) == 1 then redis.call('RENAME', counting, counted) end
  redis.call('UNLINK', counting)
  redis.call('HSET', table_, 'second', second)
end
local function rateOf(id)
  return (redis.call('ZSCORE', counting, id) or 0) + (redis.call('ZSCORE', counted, id) or 0) * (1 - now % 1000 / 1000)
end

local routes, size, stored = {}, 0, redis.call('HGETALL', table_)
for i = 1, #stored, 2 do
  if stored[i] ~= 'second' then routes[string.sub(stored[i], 2)], size = cjson.decode(stored[i + 1]), size + 1 end
end
local function raise(id, till)
  if not routes[id] and size >= ${MAX_ROUTES} then return nil end
  if not routes[id] then routes[id], size = { ['until'] = 0 }, size + 1 end
  local route = routes[id]
  route.replicas, route.warmAt, route['until'] = most, now, math.max(route['until'], till)
  return route
end

for _, read in ipairs(report.reads) do
  redis.call('ZINCRBY', counting, read[2], read[1])
  local rate, route = rateOf(read[1]), routes[read[1]]
  if most > 0 and rate >= threshold then raise(read[1], now + ${ROUTE_TTL_MS})
  elseif route and rate >= threshold / 2 then route.warmAt, route['until'] = now, math.max(route['until'], now + ${ROUTE_TTL_MS}) end
end
redis.call('PEXPIRE', counting, 5000)
for _, used in ipairs(report.usage) do
  local route, slot = routes[used[1]], tostring(used[2])
  if route then
    route.usage = route.usage or {}
    local before = route.usage[slot] or { 0, 0 }
    route.usage[slot] = { before[1] + used[3], before[2] + used[4] }
  end
end
if report.pin then
  local id, forMs = unpack(report.pin)
  local route = forMs > 0 and raise(id, now + forMs) or routes[id]
  if route then route.pinnedUntil = now + forMs end
end

local reply, keptUntil = { now }, now + 5000
for id, route in pairs(routes) do
  local steps = math.floor((now - math.max(route.warmAt, route.pinnedUntil or 0)) / coolStep)
  if steps > 0 then route.replicas, route.warmAt = route.replicas - steps, now end
  if route.replicas < 0 or (steps > 0 and route.replicas == 0) or route['until'] <= now then redis.call('HDEL', table_, '=' .. id)
  else
    local text = cjson.encode(route)
    redis.call('HSET', table_, '=' .. id, text)
    reply[#reply + 1], reply[#reply + 2], keptUntil = id, text, math.max(keptUntil, route['until'])
  end
end
redis.call('PEXPIREAT', table_, string.format('%.0f', keptUntil))
return reply`,
);

/** This process's copy of the route table. Reads consult only the copy, so the table is never a hot key. */
export class Routes {
  private routes = new Map<string, Route>();
  private clockOffsetMs = 0;

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly guard: Guard,
    private readonly tuning: Tuning,
  ) {}

  get all(): ReadonlyMap<string, Route> {
    return this.routes;
  }

  /** The slots of an id's replicas, on distinct primaries as the cluster is now. */
  slotsOf(id: string): number[] {
    const route = this.routes.get(id);
    if (!route || route.until <= Date.now() + this.clockOffsetMs) return [];
    const { key, slot } = this.keys.entry(id);
    return this.guard.topology.replicaSlots(key, slot, Math.min(route.replicas, this.tuning.maxReplicas));
  }

  async exchange(report: Report): Promise<void> {
    const { connection, keys, guard, tuning } = this;
    const most = guard.topology.replicaSlots(keys.channel, keys.slot, tuning.maxReplicas).length;
    const args: Arg[] = [tuning.hotThreshold, most, tuning.coolStepMs, toBytes(JSON.stringify(report))];
    const [now, ...flat] = await guard.call(keys.slot, REPORT_WAIT_MS, () =>
      connection.runOnce<[number, ...Bytes[]]>(exchange, keys.slot, keys.fleet, args),
    );
    this.clockOffsetMs = Number(now) - Date.now();
    this.routes = new Map();
    for (let i = 0; i < flat.length; i += 2)
      this.routes.set(toText(flat[i]!), JSON.parse(flat[i + 1]!) as Route);
  }
}
