import { memoized } from '../../memoized';
import type { MemoryUse, Script } from '../../redis/script';
import { ALGEBRA, RANGE_STORES } from './algebra-commands';
import { RUN } from './core';
import { FIELD_READS, FIELD_REMOVALS, FIELD_WRITES, MEMBER_MOVES, MEMBER_WRITES } from './field-commands';
import { LISTED_FIELDS } from './field-ttl-commands';
import { GEO_SEARCHES, POSITIONS } from './geo-commands';
import { COPIES, DELETIONS, PRESENCE, RENAMES, REVIVALS, TTL_CHANGES, WATCHED_WRITES } from './key-commands';
import { type Module, scriptOf } from './module';
import { SORTS } from './sort-commands';
import { COUNTS, PAGES, POPS, RANGE_REMOVALS, RANGES, RANKS } from './sorted-commands';
import { DRAWS, LENGTHS, SCANS, WHOLE_READS } from './whole-commands';

/** How many shards one script can visit in about a millisecond, if it only looks at each. */
const SHARDS_LOOKED_AT = 1024;
/** The same, if it searches or changes each. */
const SHARDS_WORKED_ON = 256;

/** Commands that one module of the library runs. */
export interface Family {
  readonly module: Module;
  /** Outside a transaction, the client takes the steps itself for a key at rest that has more shards than this. */
  readonly mostShards: number;
  /** Whether its work is bounded by its arguments and the shard count. If not, the script may fail with TOOBIG. */
  readonly isBounded: boolean;
}

function bounded(module: Module, mostShards = Infinity): Family {
  return { module, mostShards, isBounded: true };
}

function unbounded(module: Module, mostShards: number): Family {
  return { module, mostShards, isBounded: false };
}

/** These two names are not commands. Passing one to `scriptFor` only adds its module to the script. */
export const REVIVE = 'REVIVE';
export const TOUCH_FENCES = 'TOUCHFENCES';

const FAMILIES: readonly [Family, names: string][] = [
  [bounded(REVIVALS), REVIVE],
  [bounded(WATCHED_WRITES), TOUCH_FENCES],
  [bounded(FIELD_WRITES), 'HINCRBY HINCRBYFLOAT HMSET HSET HSETNX ZINCRBY'],
  [bounded(MEMBER_WRITES), 'GEOADD SADD ZADD'],
  [bounded(FIELD_READS), 'HEXISTS HGET HMGET HSTRLEN SISMEMBER SMISMEMBER ZMSCORE ZSCORE'],
  [bounded(FIELD_REMOVALS), 'HDEL REMOVEIFUNCHANGED SREM ZREM'],
  [
    bounded(LISTED_FIELDS),
    'HEXPIRE HEXPIREAT HEXPIRETIME HGETDEL HGETEX HPERSIST HPEXPIRE HPEXPIREAT HPEXPIRETIME HPTTL HSETEX HTTL ' +
      'STOREENTRIES',
  ],
  [bounded(POSITIONS), 'GEODIST GEOHASH GEOPOS'],
  [bounded(MEMBER_MOVES), 'SMOVE'],
  [bounded(TTL_CHANGES, SHARDS_LOOKED_AT), 'EXPIRE EXPIREAT PERSIST PEXPIRE PEXPIREAT'],
  [bounded(PRESENCE, SHARDS_LOOKED_AT), 'EXISTS EXPIRETIME PEXPIRETIME PTTL TOUCH TTL TYPE'],
  [bounded(LENGTHS, SHARDS_LOOKED_AT), 'HLEN SCARD ZCARD'],
  [bounded(SCANS, SHARDS_LOOKED_AT), 'HSCAN SSCAN ZSCAN'],
  [bounded(DELETIONS, SHARDS_WORKED_ON), 'DEL UNLINK'],
  [bounded(RENAMES, SHARDS_WORKED_ON), 'RENAME RENAMENX'],
  [bounded(COUNTS, SHARDS_WORKED_ON), 'ZCOUNT ZLEXCOUNT'],
  [bounded(RANKS, SHARDS_WORKED_ON), 'ZRANK ZREVRANK'],
  [bounded(PAGES, SHARDS_WORKED_ON), 'ORDEREDPAGE'],
  [unbounded(WHOLE_READS, SHARDS_LOOKED_AT), 'HGETALL HKEYS HVALS SMEMBERS'],
  [unbounded(DRAWS, SHARDS_LOOKED_AT), 'HRANDFIELD SPOP SRANDMEMBER ZRANDMEMBER'],
  [
    unbounded(RANGES, SHARDS_WORKED_ON),
    'ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE',
  ],
  [unbounded(POPS, SHARDS_WORKED_ON), 'BZMPOP BZPOPMAX BZPOPMIN ZMPOP ZPOPMAX ZPOPMIN'],
  [unbounded(RANGE_REMOVALS, SHARDS_WORKED_ON), 'ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE'],
  [unbounded(RANGE_STORES, SHARDS_WORKED_ON), 'ZRANGESTORE'],
  [
    unbounded(GEO_SEARCHES, SHARDS_WORKED_ON),
    'GEOHITS GEORADIUS GEORADIUSBYMEMBER GEORADIUSBYMEMBER_RO GEORADIUS_RO GEOSEARCH GEOSEARCHSTORE',
  ],
  [unbounded(SORTS, SHARDS_WORKED_ON), 'SORT SORT_RO'],
  [unbounded(COPIES, SHARDS_WORKED_ON), 'COPY'],
  [
    unbounded(ALGEBRA, SHARDS_WORKED_ON),
    'BADOPTIONS SDIFF SDIFFSTORE SINTER SINTERCARD SINTERSTORE SUNION SUNIONSTORE ' +
      'ZDIFF ZDIFFSTORE ZINTER ZINTERCARD ZINTERSTORE ZUNION ZUNIONSTORE',
  ],
];

/** The library's commands, by name: every command of the table, and a few of keyshard's own. */
export const LIBRARY: ReadonlyMap<string, Family> = new Map(
  FAMILIES.flatMap(([family, names]) => names.split(' ').map((name) => [name, family] as const)),
);

const MODULES = FAMILIES.map(([{ module }]) => module);

/** A script with more modules than this gets them all. That bounds how many different scripts a server has to cache. */
const MOST_MODULES_CHOSEN = 4;

const scripts: Record<MemoryUse, Map<number, Script>> = {
  reads: new Map(),
  grows: new Map(),
  frees: new Map(),
};

const wholeLibrary = memoized((use: MemoryUse) => scriptOf(use, [...MODULES, RUN]));

/** The script that runs the commands with these names. */
export function scriptFor(use: MemoryUse, names: readonly string[]): Script {
  // The set of modules in use, with one bit for each. That allows no more than 32 families.
  let used = 0;
  for (const name of names) used |= 1 << MODULES.indexOf(LIBRARY.get(name)!.module);
  let script = scripts[use].get(used);
  if (!script) {
    const chosen = MODULES.filter((_, index) => used & (1 << index));
    script = chosen.length > MOST_MODULES_CHOSEN ? wholeLibrary(use) : scriptOf(use, [...chosen, RUN]);
    if (chosen.length <= MOST_MODULES_CHOSEN) scripts[use].set(used, script);
  }
  return script;
}
