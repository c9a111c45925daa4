import { COMMANDS } from './table';

// The commands of Redis and Valkey, classed by name. A command that is in none of these lists, nor in the command
// table, is unknown: see `execute/unknown-commands.ts`.

function names(text: string): ReadonlySet<string> {
  return new Set(text.trim().split(/\s+/));
}

function union(...lists: Iterable<string>[]): ReadonlySet<string> {
  return new Set(lists.flatMap((list) => [...list]));
}

export const WITHOUT_KEYS = names(`
  ACL ASKING AUTH BGREWRITEAOF BGSAVE CLIENT CLUSTER COMMAND COMMANDLOG CONFIG DBSIZE DEBUG DISCARD ECHO EXEC FAILOVER
  FLUSHALL FLUSHDB FUNCTION HELLO HOTKEYS INFO KEYS LASTSAVE LATENCY LOLWUT MODULE MONITOR MULTI PFSELFTEST PING
  PSUBSCRIBE PSYNC PUBLISH PUBSUB PUNSUBSCRIBE QUIT RANDOMKEY READONLY READWRITE REPLCONF REPLICAOF RESET ROLE SAVE SCAN
  SCRIPT SELECT SENTINEL SHUTDOWN SLAVEOF SLOWLOG SPUBLISH SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE SWAPDB SYNC TIME TRIMSLOTS
  UNSUBSCRIBE UNWATCH WAIT WAITAOF`);

/** These change the connection's state, so that later commands mean something else, or are not allowed. */
export const CHANGES_THE_CONNECTION = names(`
  AUTH HELLO MONITOR PSUBSCRIBE PUNSUBSCRIBE QUIT RESET SELECT SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE UNSUBSCRIBE`);

export const OF_REPLICATION = names('PSYNC SYNC');
/** Commands and subcommands that concern only the node that gets them. The proxy has no answer to them for a cluster. */
export const OF_ONE_NODE = union(
  names(`
    ACL BGREWRITEAOF BGSAVE CLUSTER CONFIG DEBUG FAILOVER LATENCY MODULE MONITOR PUBSUB REPLICAOF SAVE SHUTDOWN
    SLAVEOF SLOWLOG SPUBLISH SSUBSCRIBE SUNSUBSCRIBE SWAPDB WAIT WAITAOF`),
  ['CACHING', 'KILL', 'LIST', 'PAUSE', 'TRACKING', 'UNBLOCK', 'UNPAUSE'].map(
    (subcommand) => `CLIENT ${subcommand}`,
  ),
);
/** The exceptions to OF_ONE_NODE: subcommands that any node can answer. */
export const SUBCOMMANDS_FOR_ANY_NODE: ReadonlySet<string> = union(
  ['ACL CAT', 'ACL WHOAMI', 'CONFIG GET'],
  ['INFO', 'KEYSLOT', 'MYID', 'NODES', 'SHARDS', 'SLOTS'].map((subcommand) => `CLUSTER ${subcommand}`),
);

export const MAY_BLOCK = names(`
  BLMOVE BLMPOP BLPOP BRPOP BRPOPLPUSH BZMPOP BZPOPMAX BZPOPMIN WAIT WAITAOF XREAD XREADGROUP`);

/** The commands of MAY_BLOCK that wait for earlier writes to become durable. */
export const AWAITS_WRITES = names('WAIT WAITAOF');

/** The commands of MAY_BLOCK that block only with the option BLOCK. */
export const BLOCKS_ONLY_IF_TOLD = names('XREAD XREADGROUP');

/** These can read a whole key, so their reply can be as big as their keys. */
export const READS_MANY = names(`
  HGETALL HKEYS HVALS SDIFF SINTER SMEMBERS SORT SORT_RO SUNION ZDIFF ZINTER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANGESTORE
  ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZUNION`);

export const LISTS_KEYS = names('KEYS RANDOMKEY SCAN');
/** After one of these a cached layout may be another database's, or gone. */
export const LOSES_LAYOUTS = names('FLUSHALL FLUSHDB SELECT SWAPDB');

/** They say whether a key exists, or for how long. */
export const READS_LIFE = names('EXISTS EXPIRETIME PEXPIRETIME PTTL TOUCH TTL');
/** No subcommand of these changes a key. They are listed because Redis flags only the subcommands as read-only. */
export const DESCRIBES_A_KEY = names('MEMORY OBJECT XINFO');
export const DELETIONS = names('DEL UNLINK');
/** They set a TTL by their second argument, which is a length of time or a point in time. */
export const EXPIRIES: ReadonlyMap<string, { unitMs: number; isAbsolute: boolean }> = new Map([
  ['EXPIRE', { unitMs: 1000, isAbsolute: false }],
  ['EXPIREAT', { unitMs: 1000, isAbsolute: true }],
  ['PEXPIRE', { unitMs: 1, isAbsolute: false }],
  ['PEXPIREAT', { unitMs: 1, isAbsolute: true }],
]);

/** They run a script, by its text or its SHA1. */
export const EVALS = names('EVAL EVALSHA EVALSHA_RO EVAL_RO');
export const READ_ONLY_EVALS = names('EVALSHA_RO EVAL_RO');
/** For each command that takes a script's SHA1, the one that takes its text. */
export const EVAL_OF_TEXT: ReadonlyMap<string, string> = new Map([
  ['EVALSHA', 'EVAL'],
  ['EVALSHA_RO', 'EVAL_RO'],
]);
export const FUNCTION_CALLS = names('FCALL FCALL_RO');
export const SCRIPTS = union(EVALS, FUNCTION_CALLS);
export const SORTS = names('SORT SORT_RO');
export const RENAMES = names('RENAME RENAMENX');
export const SCANS_A_KEY = names('HSCAN SSCAN ZSCAN');
export const BLOCKING_SORTED_SET_POPS = names('BZMPOP BZPOPMAX BZPOPMIN');

export const ON_HASHES = names(`
  HDEL HEXISTS HEXPIRE HEXPIREAT HEXPIRETIME HGET HGETALL HGETDEL HGETEX HINCRBY HINCRBYFLOAT HKEYS HLEN HMGET HMSET
  HPERSIST HPEXPIRE HPEXPIREAT HPEXPIRETIME HPTTL HRANDFIELD HSCAN HSET HSETEX HSETNX HSTRLEN HTTL HVALS`);

export const ON_SETS = names(`
  SADD SCARD SDIFF SDIFFSTORE SINTER SINTERCARD SINTERSTORE SISMEMBER SMEMBERS SMISMEMBER SMOVE SPOP SRANDMEMBER SREM
  SSCAN SUNION SUNIONSTORE`);

export const ON_SORTED_SETS = names(`
  BZMPOP BZPOPMAX BZPOPMIN GEOADD GEODIST GEOHASH GEOPOS GEORADIUS GEORADIUSBYMEMBER GEORADIUSBYMEMBER_RO GEORADIUS_RO
  GEOSEARCH GEOSEARCHSTORE ZADD ZCARD ZCOUNT ZDIFF ZDIFFSTORE ZINCRBY ZINTER ZINTERCARD ZINTERSTORE ZLEXCOUNT ZMPOP
  ZMSCORE ZPOPMAX ZPOPMIN ZRANDMEMBER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANGESTORE ZRANK ZREM ZREMRANGEBYLEX
  ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE ZUNION ZUNIONSTORE`);

/** On lists, streams and vector sets. To these a fence is a key of the wrong type, just as the collection was. */
export const ON_UNSHARDED_TYPES = names(`
  BLMOVE BLMPOP BLPOP BRPOP BRPOPLPUSH LINDEX LINSERT LLEN LMOVE LMPOP LPOP LPOS LPUSH LPUSHX LRANGE LREM LSET LTRIM
  RPOP RPOPLPUSH RPUSH RPUSHX
  XACK XACKDEL XADD XAUTOCLAIM XCFGSET XCLAIM XDEL XDELEX XGROUP XIDMPRECORD XINFO XLEN XPENDING XRANGE XREAD XREADGROUP
  XREVRANGE XSETID XTRIM
  VADD VCARD VDIM VEMB VGETATTR VINFO VISMEMBER VLINKS VRANDMEMBER VRANGE VREM VSETATTR VSIM`);

/** They need a number or a HyperLogLog, which a fence's text is not. */
const PARSES_A_STRING = names('DECR DECRBY INCR INCRBY INCRBYFLOAT PFADD PFCOUNT PFDEBUG PFMERGE');

/** They give WRONGTYPE on a collection. */
export const NEEDS_A_STRING = union(
  PARSES_A_STRING,
  names(`
    APPEND BITCOUNT BITFIELD BITFIELD_RO BITPOS DELIFEQ DIGEST GET GETBIT GETDEL GETEX GETRANGE GETSET SETBIT SETRANGE
    STRLEN SUBSTR`),
);

/**
 * These replace a key of any type by a string, or else reply that they did nothing. Some options of SET are
 * exceptions: see `setOptionsIn`.
 */
export const REPLACES_OUTRIGHT = names('MSET MSETNX PSETEX SET SETEX SETNX');
/** REPLACES_OUTRIGHT and MSETEX. That one is apart because it can be told to replace only keys that exist. */
export const REPLACES_BY_STRING = union(REPLACES_OUTRIGHT, names('MSETEX'));

export const ON_STRINGS = union(NEEDS_A_STRING, REPLACES_BY_STRING, names('BITOP LCS MGET'));

/** They treat a key as one value, of any type, so no sharded key takes them. */
export const ON_A_WHOLE_VALUE = names('DELEX DUMP MIGRATE MOVE OBJECT RESTORE RESTORE-ASKING');
const ON_ANY_TYPE = union(ON_A_WHOLE_VALUE, names('MEMORY WATCH'));

/** They overwrite their destination whatever its type, and so would overwrite a fence. */
export const STORES_A_RESULT = names(`
  GEORADIUS GEORADIUSBYMEMBER GEOSEARCHSTORE SDIFFSTORE SINTERSTORE SUNIONSTORE ZDIFFSTORE ZINTERSTORE ZRANGESTORE
  ZUNIONSTORE`);

/** These fail on a fence and leave it as it is. The exception is the destination of a command in STORES_A_RESULT. */
export const FAILS_ON_A_FENCE = union(
  ON_HASHES,
  ON_SETS,
  ON_SORTED_SETS,
  ON_UNSHARDED_TYPES,
  PARSES_A_STRING,
);

/** A script cannot run these, or would round or reshape their replies. */
export const NOT_IN_SCRIPTS = union(
  SCRIPTS,
  names('BITFIELD BITFIELD_RO GEORADIUS GEORADIUSBYMEMBER GEOSEARCHSTORE LCS MIGRATE'),
);

export const KNOWN = union(COMMANDS.keys(), WITHOUT_KEYS, FAILS_ON_A_FENCE, ON_STRINGS, ON_ANY_TYPE, SCRIPTS);
