// Random arguments for each command of the table.
import fc from 'fast-check';

type Part = fc.Arbitrary<unknown> | string | number;

const one = (...choices: unknown[]) => fc.constantFrom(...choices);
const args = (...parts: Part[]) =>
  fc
    .tuple(...parts.map((part) => (typeof part === 'object' ? part : fc.constant(part))))
    .map((list) => list.flat(3).map(String));
const maybe = (...parts: Part[]) => fc.oneof(fc.constant([]), args(...parts));
const some = (item: fc.Arbitrary<unknown>, maxLength = 5) => fc.array(item, { minLength: 1, maxLength });
const mostly = (usual: fc.Arbitrary<unknown>, rare: fc.Arbitrary<unknown>) =>
  fc.oneof({ weight: 14, arbitrary: usual }, { weight: 1, arbitrary: rare });
const counted = (keys: fc.Arbitrary<unknown[]>) => keys.map((list) => [list.length, ...list]);

export const COLLECTIONS = ['h1', 'h2', 's1', 's2', 'z1', 'z2', 'lex', 'geo'];
export const STRING_KEY = 'text';
/** The keys that any command may be given. The scores of the other two have to keep their meaning. */
const ORDINARY = COLLECTIONS.filter((key) => key !== 'lex' && key !== 'geo');
/** Every word that stands for a key. */
export const KEY_WORDS = [...COLLECTIONS, STRING_KEY, 'none', 'junk', 'list'];

const anyKey = one(...ORDINARY, 'none');
const stranger = fc.oneof(one(STRING_KEY), anyKey);
const hash = mostly(one('h1', 'h1', 'h2'), stranger);
const set = mostly(one('s1', 's2'), stranger);
const zset = mostly(one('z1', 'z2'), stranger);
const operand = fc.oneof(zset, zset, one('s1', 'lex', 'none'));
const pair = fc.oneof(
  one(['h1', 'h2'], ['h2', 'h1'], ['s1', 's2'], ['s2', 's1'], ['z1', 'z2'], ['z2', 'z1']),
  args(anyKey, anyKey),
);

const FIELDS = ['a', 'B', 'b', 'ab', 'c', '', '用', '😀', '\uffff', '__proto__', '7', '10'];
const field = one(...FIELDS);
const value = one(
  '',
  '0',
  '5',
  '-3',
  '1.5',
  'text',
  '=',
  '-',
  '值',
  '9007199254740993',
  '9223372036854775807',
);
const score = one(
  0,
  1,
  1,
  2,
  3,
  -1.5,
  0.1,
  1e-300,
  9_007_199_254_740_991,
  '0.30000000000000004',
  '+inf',
  '-inf',
);
const bound = fc.tuple(one('', '', '('), score).map((parts) => parts.join(''));
const lexBound = fc.oneof(
  one('-', '+'),
  fc.tuple(one('[', '('), field).map((parts) => parts.join('')),
);
const rank = fc.integer({ min: -7, max: 7 });
const count = fc.integer({ min: -12, max: 12 });
const limit = maybe('LIMIT', fc.integer({ min: -1, max: 3 }), fc.integer({ min: -1, max: 4 }));
const scores = maybe(one('WITHSCORES', 'withscores'));
const flags = one([], [], [], ['NX'], ['xx', 'CH'], ['GT', 'CH'], ['LT'], ['NX', 'XX'], ['GT', 'NX']);
const scan = (key: Part, ...options: string[]) =>
  args(key, 0, maybe('MATCH', '[a-c]*'), maybe('COUNT', one(1, 100)), maybe(...options));
const range = fc.oneof(
  args(zset, rank, rank, maybe('REV')),
  args(zset, bound, bound, 'BYSCORE', maybe('REV'), limit),
  args('lex', lexBound, lexBound, 'BYLEX', maybe('REV'), limit),
);
// Among three operands of one size, Redis adds in no set order.
const weighted = fc.oneof(
  args(
    2,
    operand,
    operand,
    maybe('WEIGHTS', one(1, 2, 0, -0.5), one(1, 3, 0.1)),
    maybe('AGGREGATE', one('SUM', 'min', 'MAX')),
  ),
  args(counted(some(operand, 3)), 'AGGREGATE', 'MAX'),
);
const sets = some(fc.oneof(set, set, one('none')), 3);
// Far apart, so that no comparison hangs on the clock. Each scale has a time that has passed.
const condition = one([], [], [], ['NX'], ['XX'], ['gt'], ['LT'], ['XX', 'GT'], ['NX', 'LT']);
const expiry = (...times: number[]) => args(anyKey, mostly(one(...times), one(0, -5)), condition);

const listed = args('FIELDS', counted(some(field)));
const listedPairs = some(args(field, value), 3).map((pairs) => ['FIELDS', pairs.length, ...pairs.flat()]);
// Redis 8 takes options on either side of the list.
const around = (options: Part, list: Part) => mostly(args(options, list), args(list, options));
// Two relative times are never compared, since that would hang on the clock.
const fieldExpiry = (times: number[], ...conditions: string[]) =>
  args(hash, mostly(one(...times), one(0)), around(maybe(one('NX', 'xx', ...conditions)), listed));
const ttlOption = one([], ['EX', 5000], ['px', 8e7], ['EXAT', 4e9], ['PXAT', 7e12], ['PXAT', 1]);

// No two members share a position, since Redis leaves the order of those open.
const place = fc
  .tuple(fc.nat(FIELDS.length - 1), fc.constantFrom(0.0001, 0.03, 1.1, 6))
  .map(([at, step]) => [
    13.1 + step * ((at * 5) % 12) - step * 4,
    38.1 + step * (at % 7) - step * 3.3,
    FIELDS[at],
  ]);
const geo = mostly(one('geo'), one(STRING_KEY, 'none'));
const centre = one([13, 38], [13.1003, 38.0998], [10.5, 44], [-170, -60]);
const radius = one([30, 'm'], [9, 'km'], [400, 'MI'], [3000, 'km'], [0, 'ft']);
const area = args(
  fc.oneof(args('FROMLONLAT', centre), args('frommember', field)),
  fc.oneof(args('BYRADIUS', radius), args('BYBOX', one(60, 20, 900), radius)),
);
const choice = args(maybe(one('ASC', 'desc')), maybe('COUNT', one(1, 3), maybe('ANY')));
const details = args(maybe('WITHCOORD'), maybe('WITHDIST'), maybe('withhash'));
const detailsOrStore = fc.oneof(details, args(one('STORE', 'STOREDIST'), one('z1', 'z2')));

const sorting = args(
  fc.oneof(set, zset),
  mostly(one('ALPHA'), one([])),
  maybe('DESC'),
  limit,
  maybe('GET', '#'),
);
const soon = mostly(one(0.001), one(-1, 'soon'));
const zsets = some(fc.oneof(zset, one('none')), 3);

/** The commands that Redis 7.0 lacks. */
export const RECENT: Record<string, fc.Arbitrary<string[]>> = {
  HEXPIRE: fieldExpiry([1000, 90_000]),
  HEXPIREAT: fieldExpiry([4e9, 5e9], 'GT', 'LT'),
  HEXPIRETIME: args(hash, listed),
  HGETDEL: args(hash, listed),
  HGETEX: args(hash, around(fc.oneof(ttlOption, one('PERSIST')), listed)),
  HPERSIST: args(hash, listed),
  HPEXPIRE: fieldExpiry([5e6, 7e8]),
  HPEXPIREAT: fieldExpiry([6e12, 7e12], 'GT', 'LT'),
  HPEXPIRETIME: args(hash, listed),
  HPTTL: args(hash, listed),
  HSETEX: args(
    hash,
    mostly(one([], [], ['FNX'], ['fxx']), one('NX', 'XX')),
    around(fc.oneof(ttlOption, one('KEEPTTL')), listedPairs),
  ),
  HTTL: args(hash, listed),
};

export const ARGUMENTS: Record<string, fc.Arbitrary<string[]>> = {
  ...RECENT,
  HDEL: args(hash, some(field)),
  HEXISTS: args(hash, field),
  HGET: args(hash, field),
  HGETALL: args(hash),
  HINCRBY: args(hash, field, count),
  HINCRBYFLOAT: args(hash, field, one(0.5, '1e2')),
  HKEYS: args(hash),
  HLEN: args(hash),
  HMGET: args(hash, some(field)),
  HMSET: args(hash, some(args(field, value))),
  HRANDFIELD: args(hash, maybe(count, maybe('WITHVALUES'))),
  HSCAN: scan(hash, 'NOVALUES'),
  HSET: args(hash, some(args(field, value))),
  HSETNX: args(hash, field, value),
  HSTRLEN: args(hash, field),
  HVALS: args(hash),

  SADD: args(set, some(field)),
  SCARD: args(set),
  SDIFF: args(sets),
  SDIFFSTORE: args(one('s1', 's2'), sets),
  SINTER: args(sets),
  SINTERCARD: args(counted(sets), maybe('LIMIT', fc.nat(3))),
  SINTERSTORE: args(one('s1', 's2'), sets),
  SISMEMBER: args(set, field),
  SMEMBERS: args(set),
  SMISMEMBER: args(set, some(field)),
  SMOVE: args(set, set, field),
  SPOP: args(set, maybe(fc.nat(4))),
  SRANDMEMBER: args(set, maybe(count)),
  SREM: args(set, some(field)),
  SSCAN: scan(set),
  SUNION: args(sets),
  SUNIONSTORE: args(one('s1', 's2'), sets),

  ZADD: fc.oneof(
    { weight: 5, arbitrary: args(zset, flags, some(args(score, field))) },
    { weight: 1, arbitrary: args(zset, flags, 'INCR', score, field) },
    { weight: 2, arbitrary: args('lex', some(args(0, field))) },
  ),
  ZCARD: args(zset),
  ZCOUNT: args(zset, bound, bound),
  ZDIFF: args(counted(some(operand, 3)), scores),
  ZDIFFSTORE: args(one('z1', 'z2'), counted(some(operand, 3))),
  ZINCRBY: args(zset, score, field),
  ZINTER: args(weighted, scores),
  ZINTERCARD: args(counted(some(operand, 3)), maybe('LIMIT', fc.nat(3))),
  ZINTERSTORE: args(one('z1', 'z2'), weighted),
  ZLEXCOUNT: args('lex', lexBound, lexBound),
  ZMPOP: args(counted(some(fc.oneof(zset, one('none')), 3)), one('MIN', 'max'), maybe('COUNT', fc.nat(3))),
  ZMSCORE: args(zset, some(field)),
  ZPOPMAX: args(zset, maybe(fc.nat(3))),
  ZPOPMIN: args(zset, maybe(fc.nat(3))),
  ZRANDMEMBER: args(zset, maybe(count, scores)),
  ZRANGE: args(range, scores),
  ZRANGEBYLEX: args('lex', lexBound, lexBound, limit),
  ZRANGEBYSCORE: args(zset, bound, bound, scores, limit),
  ZRANGESTORE: args(one('z1', 'z2'), range),
  ZRANK: args(zset, field, maybe('WITHSCORE')),
  ZREM: args(zset, some(field)),
  ZREMRANGEBYLEX: args('lex', lexBound, lexBound),
  ZREMRANGEBYRANK: args(zset, rank, rank),
  ZREMRANGEBYSCORE: args(zset, bound, bound),
  ZREVRANGE: args(zset, rank, rank, scores),
  ZREVRANGEBYLEX: args('lex', lexBound, lexBound, limit),
  ZREVRANGEBYSCORE: args(zset, bound, bound, limit, scores),
  ZREVRANK: args(zset, field, maybe('WITHSCORE')),
  ZSCAN: scan(zset, 'NOSCORES'),
  ZSCORE: args(zset, field),
  ZUNION: args(weighted, scores),
  ZUNIONSTORE: args(one('z1', 'z2'), weighted),

  BZMPOP: args(soon, counted(zsets), one('MIN', 'max'), maybe('COUNT', fc.nat(3))),
  BZPOPMAX: args(zsets, soon),
  BZPOPMIN: args(zsets, soon),

  GEOADD: args(
    geo,
    one([], [], [], ['NX'], ['xx', 'CH'], ['NX', 'XX']),
    some(mostly(place, one([200, 0, 'a']))),
  ),
  GEODIST: args(geo, field, field, maybe(one('km', 'FT', 'mi', 'yd'))),
  GEOHASH: args(geo, fc.array(field, { maxLength: 4 })),
  GEOPOS: args(geo, fc.array(field, { maxLength: 4 })),
  GEORADIUS: args(geo, centre, radius, choice, detailsOrStore),
  GEORADIUSBYMEMBER: args(geo, field, radius, choice, detailsOrStore),
  GEORADIUSBYMEMBER_RO: args(geo, field, radius, choice, details),
  GEORADIUS_RO: args(geo, centre, radius, choice, details),
  GEOSEARCH: args(geo, area, choice, details),
  GEOSEARCHSTORE: args(one('z1', 'z2'), geo, area, choice, maybe('STOREDIST')),

  COPY: args(pair, maybe('REPLACE')),
  DEL: args(some(anyKey, 2)),
  EXISTS: args(some(stranger, 3)),
  EXPIRE: expiry(1000, 90_000),
  EXPIREAT: expiry(4e9, 5e9),
  EXPIRETIME: args(anyKey),
  PERSIST: args(anyKey),
  PEXPIRE: expiry(5e6, 7e8),
  PEXPIREAT: expiry(6e12, 7e12),
  PEXPIRETIME: args(anyKey),
  PTTL: args(anyKey),
  RENAME: args(pair),
  RENAMENX: args(pair),
  SORT: args(sorting, maybe('STORE', 'list')),
  SORT_RO: sorting,
  TOUCH: args(some(stranger, 2)),
  TTL: args(anyKey),
  TYPE: args(stranger),
  UNLINK: args(anyKey),
};

export type CommandLine = [name: string, ...args: string[]];

export const lineOf = (name: string) => ARGUMENTS[name]!.map((list): CommandLine => [name, ...list]);
const anyLine = fc.constantFrom(...Object.keys(ARGUMENTS)).chain(lineOf);
export const addition = fc.constantFrom('HSET', 'SADD', 'ZADD', 'ZADD', 'GEOADD').chain(lineOf);

/** A call with its last argument dropped or spoilt, or with one more. */
const mistake = fc
  .tuple(
    anyLine.filter(
      // A spoilt timeout could make a pop wait, and a spoilt position would not be the member's own.
      (line) =>
        !line.includes(STRING_KEY) && !line.includes('lex') && !/^(RENAME|BZPOP|GEOADD)/.test(line[0]),
    ),
    fc.nat(1),
    one([], ['junk'], ['-1'], ['1.5'], ['LIMIT']),
  )
  .map(
    ([line, dropped, added]) =>
      [...line.slice(0, line.length - dropped), ...(added as string[])] as CommandLine,
  )
  // Redis reads this as a very high cursor.
  .filter(([name, , cursor]) => !name.endsWith('SCAN') || cursor !== '-1');

export const commandLine = fc.oneof(
  { weight: 12, arbitrary: anyLine },
  { weight: 5, arbitrary: addition },
  { weight: 2, arbitrary: mistake },
);

const IN_TRANSACTIONS =
  /^(H(DEL|EXISTS|M?[GS]ET|SETNX|INCRBY\w*|STRLEN)|S(ADD|REM|M?ISMEMBER)|Z(ADD|REM|INCRBY|M?SCORE)|GEO(ADD|POS)|H(P?EXPIREAT|PEXPIRETIME|GETDEL)|P?EXPIRE\w*|P?TTL|PERSIST)$/;
const atomicLine = fc
  .constantFrom(...Object.keys(ARGUMENTS).filter((name) => IN_TRANSACTIONS.test(name)))
  .chain(lineOf);
const emptying = one(['HDEL', 'h1'], ['SREM', 's1'], ['ZREM', 'z1']).map(
  (start) => [...(start as string[]), ...FIELDS] as CommandLine,
);

/** Mostly of commands that spread shards take, and often on one key and field, as a cluster needs. */
export const transaction = fc
  .tuple(
    fc.array(fc.oneof({ weight: 20, arbitrary: atomicLine }, { weight: 3, arbitrary: emptying }, anyLine), {
      minLength: 1,
      maxLength: 12,
    }),
    fc.boolean(),
  )
  .map(([lines, isOnOneKey]) =>
    lines.filter((line) => !line[0].endsWith('SCAN') && (!isOnOneKey || line[1] === lines[0]![1])),
  );

/** Any commands at all, as shards that are together take. */
export const anyTransaction = fc
  .array(fc.oneof({ weight: 12, arbitrary: commandLine }, emptying), { minLength: 1, maxLength: 12 })
  .map((lines) => lines.filter((line) => !line[0].endsWith('SCAN')));

const onFieldOf = (key: string, name: string) => {
  const lines = {
    h: [
      args(one('HDEL', 'HEXISTS', 'HGET', 'HMGET', 'HSTRLEN'), key, name),
      args(one('HSET', 'HMSET', 'HSETNX'), key, name, value),
      args(one('HINCRBY', 'HINCRBYFLOAT'), key, name, count),
    ],
    s: [args(one('SADD', 'SISMEMBER', 'SMISMEMBER', 'SREM'), key, name)],
    z: [
      args(one('ZMSCORE', 'ZREM', 'ZSCORE'), key, name),
      args('ZADD', key, flags, score, name),
      args('ZINCRBY', key, score, name),
    ],
  }[key[0]!]!;
  return fc.oneof(...lines);
};
const onTtlOf = (key: string) =>
  fc
    .constantFrom(...Object.keys(ARGUMENTS).filter((name) => /^P?(EXPIRE|TTL)|^PERSIST/.test(name)))
    .chain(lineOf)
    .map((line) => line.with(1, key));

/** Commands on one field between TTL commands on its key, which is all that a cluster takes on a sharded key. */
export const transactionOnOneField = fc
  .tuple(fc.constantFrom(...ORDINARY), fc.constantFrom(...FIELDS))
  .chain(([key, name]) => {
    const onTtl = fc.array(onTtlOf(key), { maxLength: 2 });
    return fc.tuple(onTtl, fc.array(onFieldOf(key, name), { minLength: 1, maxLength: 4 }), onTtl);
  })
  .map((parts) => parts.flat() as CommandLine[]);
