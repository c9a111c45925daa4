import { KeyshardError } from '../errors';
import { warnIfShardsAreHidden } from '../layout/hidden-shards';
import { type Bytes, NO_BYTES, toBytes, toText } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { defineScript, NOW_MS } from '../redis/script';
import type { CacheKeys } from './cache-keys';
import { type Guard, withDeadline } from './guard';
import type { Tuning } from './options';

export const ROUTE_TTL_MS = 60_000;
export const MAX_ROUTES = 256;
const REPORT_WAIT_MS = 1000;
const RECENT_MS = 1000;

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
 * Adds one process's counts to the fleet's, and updates the routes from them. All routes are gone through
 * only once a second, and are sent only to a process whose copy is out of date.
 * KEYS: routes, this second's reads, the last second's.
 * ARGV: threshold, the most replicas, the cooling step, the report as JSON, the revision that the caller has.
 * Reply: the time, the revision, and the table's fields and values unless the caller has them.
 *
 * A route's field is '=' and the id.
 */
const exchange = defineScript(
  'frees',
  NOW_MS,
  `local routes, counting, counted, now = KEYS[1], KEYS[2], KEYS[3], nowMs(KEYS[1])
local threshold, most, coolStep, report = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), cjson.decode(ARGV[4])
local second, last, revision = math.floor(now / 1000), unpack(redis.call('HMGET', routes, 'second', 'revision'))
local keptUntil, isRevised = now + 5000, not revision
local function find(id)
  local text = redis.call('HGET', routes, '=' .. id)
  return text and cjson.decode(text)
end
local function save(id, route)
  redis.call('HSET', routes, '=' .. id, cjson.encode(route))
  keptUntil = math.max(keptUntil, route['until'])
end
-- Small extensions are left out, so that a key which stays hot does not change the revision each time.
local function warm(id, route, replicas, till, slack)
  if not route and redis.call('HLEN', routes) >= ${MAX_ROUTES} + 2 then return end
  route = route or { ['until'] = 0 }
  if route.replicas ~= replicas or till > route['until'] + slack then route['until'], isRevised = math.max(route['until'], till), true end
  route.replicas, route.warmAt = replicas, now
  save(id, route)
  return route
end

if second ~= tonumber(last or 0) then
  redis.call('UNLINK', counted)
  if second == tonumber(last or 0) + 1 and redis.call('EXISTS', counting) == 1 then redis.call('RENAME', counting, counted) end
  redis.call('UNLINK', counting)
  redis.call('HSET', routes, 'second', second)
  for _, field in ipairs(redis.call('HKEYS', routes)) do
    local route = string.sub(field, 1, 1) == '=' and find(string.sub(field, 2))
    local steps = route and math.floor((now - math.max(route.warmAt, route.pinnedUntil or 0)) / coolStep)
    if route and (route['until'] <= now or (steps > 0 and steps >= route.replicas)) then
      isRevised = redis.call('HDEL', routes, field)
    elseif route and steps > 0 then
      route.replicas, route.warmAt, isRevised = route.replicas - steps, now, true
      save(string.sub(field, 2), route)
    end
  end
end

for _, read in ipairs(report.reads) do
  local id = read[1]
  local rate = redis.call('ZINCRBY', counting, read[2], id) + (redis.call('ZSCORE', counted, id) or 0) * (1 - now % 1000 / 1000)
  local route = rate >= threshold / 2 and find(id)
  if most > 0 and rate >= threshold then warm(id, route, most, now + ${ROUTE_TTL_MS}, 10000)
  elseif route then warm(id, route, route.replicas, now + ${ROUTE_TTL_MS}, 10000) end
end
redis.call('PEXPIRE', counting, 5000)
for _, used in ipairs(report.usage) do
  local route, slot = find(used[1]), tostring(used[2])
  if route then
    route.usage = route.usage or {}
    local before = route.usage[slot] or { 0, 0 }
    route.usage[slot] = { before[1] + used[3], before[2] + used[4] }
    save(used[1], route)
  end
end
if report.pin then
  local id, forMs = unpack(report.pin)
  local route = forMs > 0 and warm(id, find(id), most, now + forMs, 0) or find(id)
  if route then
    route.pinnedUntil = now + forMs
    save(id, route)
  end
end

if isRevised then
  revision = string.format('%.0f', math.max(now * 1000, tonumber(revision or 0) + 1))
  redis.call('HSET', routes, 'revision', revision)
end
if redis.call('PEXPIRETIME', routes) < keptUntil then redis.call('PEXPIREAT', routes, string.format('%.0f', keptUntil)) end
return { now, revision, revision ~= ARGV[5] and redis.call('HGETALL', routes) }`,
);

/** This process's copy of the route table. Reads consult only the copy, so the table is never a hot key. */
export class Routes {
  private routes = new Map<string, Route>();
  private revision = NO_BYTES;
  private recent = { at: -Infinity, request: Promise.resolve(false) };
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
    return this.possibleSlotsOf(id).slice(0, route.replicas);
  }

  possibleSlotsOf(id: string): number[] {
    const { key, slot } = this.keys.entry(id);
    return this.guard.topology.replicaSlots(key, slot, this.tuning.maxReplicas);
  }

  /** For a writer, which may never have read. False if the table cannot be had. Callers share one request a second. */
  isRecent(): Promise<boolean> {
    if (performance.now() - this.recent.at > RECENT_MS) {
      const recent = {
        at: Infinity,
        request: this.exchangeNow({ reads: [], usage: [] }).then(
          () => true,
          () => false,
        ),
      };
      const askedAt = performance.now();
      void recent.request.then((isHad) => (recent.at = isHad ? askedAt : performance.now()));
      this.recent = recent;
    }
    return this.recent.request;
  }

  /** As `exchange`, with the present topology and the whole table. */
  async exchangeNow(report: Report): Promise<void> {
    const late = (): Error => new KeyshardError('UNAVAILABLE', 'Redis did not answer in time. Try again.');
    await withDeadline(this.guard.topology.refresh(), this.tuning.timeoutMs, late);
    await this.exchange(report, NO_BYTES);
  }

  async exchange(report: Report, known = this.revision): Promise<void> {
    const { connection, keys, guard, tuning } = this;
    const most = guard.topology.replicaSlots(keys.channel, keys.slot, tuning.maxReplicas).length;
    if (
      most === 0 &&
      tuning.maxReplicas > 0 &&
      (report.pin || report.reads.some(([, count]) => count >= tuning.hotThreshold))
    ) {
      void warnIfShardsAreHidden(
        connection,
        keys.shared,
        'HotCache cannot spread replicas of a hot key. Its local tier still works.',
      );
    }
    const args: Arg[] = [
      tuning.hotThreshold,
      most,
      tuning.coolStepMs,
      toBytes(JSON.stringify(report)),
      known,
    ];
    const [now, revision, flat] = await guard.call(keys.slot, REPORT_WAIT_MS, () =>
      connection.runOnce<[number, Bytes, Bytes[] | null]>(exchange, keys.slot, keys.fleet, args),
    );
    this.clockOffsetMs = Number(now) - Date.now();
    if (!flat) return;
    [this.revision, this.routes] = [revision, new Map<string, Route>()];
    for (let i = 0; i < flat.length; i += 2) {
      if (flat[i]!.startsWith('=')) {
        this.routes.set(toText(flat[i]!).slice(1), JSON.parse(flat[i + 1]!) as Route);
      }
    }
  }
}
