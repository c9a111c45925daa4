// What "Transactions" in docs/with-sharding.md promises, written out apart from the code that keeps the promise.
import type { CommandLine } from './arguments';

type Fields = (afterKey: string[]) => string[];

const first: Fields = (args) => args.slice(0, 1);
const second: Fields = (args) => args.slice(1, 2);
const all: Fields = (args) => args;
const firstOfEachPair: Fields = (args) => args.filter((_, at) => at % 2 === 0);
const membersOfZadd: Fields = (args) => {
  const flags = ['NX', 'XX', 'GT', 'LT', 'CH', 'INCR'];
  const pairs = args.slice(args.findIndex((arg) => !flags.includes(arg.toUpperCase())));
  return pairs.filter((_, at) => at % 2 === 1);
};

const membersOfGeoadd: Fields = (args) => {
  const triples = args.slice(args.findIndex((arg) => !['NX', 'XX', 'CH'].includes(arg.toUpperCase())));
  return triples.filter((_, at) => at % 3 === 2);
};

/** The first two rows of the table in docs/commands.md: the type that each works on, and the fields that it names. */
const ON_FIELDS: Record<string, { type: string; fields: Fields }> = {
  GEOADD: { type: 'zset', fields: membersOfGeoadd },
  GEOHASH: { type: 'zset', fields: all },
  GEOPOS: { type: 'zset', fields: all },
  HDEL: { type: 'hash', fields: all },
  HEXISTS: { type: 'hash', fields: first },
  HGET: { type: 'hash', fields: first },
  HINCRBY: { type: 'hash', fields: first },
  HINCRBYFLOAT: { type: 'hash', fields: first },
  HMGET: { type: 'hash', fields: all },
  HMSET: { type: 'hash', fields: firstOfEachPair },
  HSET: { type: 'hash', fields: firstOfEachPair },
  HSETNX: { type: 'hash', fields: first },
  HSTRLEN: { type: 'hash', fields: first },
  SADD: { type: 'set', fields: all },
  SISMEMBER: { type: 'set', fields: first },
  SMISMEMBER: { type: 'set', fields: all },
  SREM: { type: 'set', fields: all },
  ZADD: { type: 'zset', fields: membersOfZadd },
  ZINCRBY: { type: 'zset', fields: second },
  ZMSCORE: { type: 'zset', fields: all },
  ZREM: { type: 'zset', fields: all },
  ZSCORE: { type: 'zset', fields: first },
};
const SETTING_A_TTL = ['EXPIRE', 'EXPIREAT', 'PEXPIRE', 'PEXPIREAT'];
const ON_THE_TTL = [...SETTING_A_TTL, 'EXPIRETIME', 'PERSIST', 'PEXPIRETIME', 'PTTL', 'TTL'];

/** The keys that may be sharded or moving while a transaction runs, each with the types that it may then have. */
export type ShardedKeys = Map<string, Set<string>>;

/** The type of key that a command on fields works on. */
export function typeFor([name]: CommandLine) {
  return ON_FIELDS[name]?.type;
}

function fieldsOf([name, , ...args]: CommandLine) {
  return ON_FIELDS[name]?.fields(args) ?? [];
}

function isAllowedOn(types: Set<string>, line: CommandLine) {
  const [name, , time] = line;
  // A TTL that has passed is a deletion. The random times are either far ahead or not positive.
  if (SETTING_A_TTL.includes(name)) return Number(time) > 0;
  if (ON_THE_TTL.includes(name)) return true;
  // A key of another type has no such fields.
  return name in ON_FIELDS && [...types].every((type) => type === typeFor(line));
}

/** "Commands on one field, next to each other, and TTL commands on the same key." */
function fitsACluster(lines: CommandLine[]) {
  const isOnFields = (line: CommandLine) => fieldsOf(line).length > 0;
  const fromFirstToLast = lines.slice(lines.findIndex(isOnFields), lines.findLastIndex(isOnFields) + 1);
  const keys = new Set(lines.map(([, key]) => key));
  const fields = new Set(lines.flatMap(fieldsOf));
  return keys.size === 1 && fields.size <= 1 && fromFirstToLast.every(isOnFields);
}

/**
 * Whether the manual leaves keyshard no right to refuse this transaction. `spread` are those of the sharded keys whose
 * shards may not be together. No field or value is named like a key.
 */
export function mustBeAccepted(
  lines: CommandLine[],
  sharded: ShardedKeys,
  spread: Set<string>,
  isCluster: boolean,
) {
  const onSpread = lines.filter((line) => line.some((word) => spread.has(word)));
  if (onSpread.length === 0) return true;
  if (isCluster && !fitsACluster(lines)) return false;
  return onSpread.every((line) => spread.has(line[1]!) && isAllowedOn(sharded.get(line[1]!)!, line));
}
