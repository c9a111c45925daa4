import assert from 'node:assert/strict';
import { isDeepStrictEqual } from 'node:util';
import type { Redis } from 'ioredis';
import { withSharding } from '../../src';
import { allKeysOf, traitsOf } from '../../src/commands/traits';
import { fanOutOver } from '../../src/redis/fan-out';
import { digest, fillHash, split } from '../support/data';
import { type Deployment, startCluster, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { until } from '../support/wait';
import { SAMPLES } from './command-samples';

const COLLECTIONS = ['hash', 'set', 'zset'];
const IN_ANY_ORDER =
  'HGETALL HKEYS HRANDFIELD HVALS SINTER SMEMBERS SPOP SRANDMEMBER SUNION ZRANDMEMBER'.split(' ');
/** Their cursors and sizes differ by design. */
const OWN_REPLIES = ['HSCAN', 'SSCAN', 'ZSCAN', 'MEMORY'];

const typeIn = (word: string) => /^<(\w+)>$/.exec(word)?.[1];
const callOf = (name: string, args: (string | Buffer)[]) => ({ name: name.toUpperCase() as any, args });

/** From the server's COMMAND output: each command and subcommand, and whether it names a key. */
async function commandsOf(deployment: Deployment) {
  const commands = (await deployment.connect({ protocol: 2 }).call('COMMAND')) as any[][];
  const isKey = (spec: any[]) => !spec[spec.indexOf('flags') + 1].includes('not_key');
  return commands
    .flatMap((command) => (command[9].length > 0 ? (command[9] as any[][]) : [command]))
    .map((command) => ({
      title: command[0].toUpperCase().split('|') as string[],
      namesKeys: command[8].some(isKey) as boolean,
      isOfModule: command[2].includes('module') as boolean,
    }));
}

function samplesOf(title: string[]) {
  return SAMPLES.filter((sample) => title.every((word, at) => sample[at] === word));
}

function fill(redis: Redis, key: string, type: string) {
  if (type === 'hash') return redis.hset(key, 'a', 1, 'b', 2, 'c', 3);
  if (type === 'set') return redis.sadd(key, 'a', 'b', 'c');
  if (type === 'zset') return redis.zadd(key, 1, 'a', 2, 'b', 3, 'c');
  if (type === 'list') return redis.rpush(key, 'a', 'b', 'c');
  return type === 'string' ? redis.set(key, 1) : undefined;
}

async function contentsOf(redis: Redis, key: string) {
  const type = await redis.type(key);
  const readers: Record<string, () => Promise<unknown>> = {
    hash: () => redis.hgetall(key),
    set: async () => (await redis.smembers(key)).sort(),
    zset: () => redis.zrange(key, 0, '-1', 'WITHSCORES'),
    list: () => redis.lrange(key, 0, -1),
    string: () => redis.get(key),
  };
  return { type, value: await readers[type]?.(), hasTtl: (await redis.pttl(key)) >= 0 };
}

async function outcomeOf(redis: Redis, name: string, args: (string | Buffer)[]) {
  try {
    const reply: any = await redis.call(name, ...args);
    if (OWN_REPLIES.includes(name)) return {};
    return { reply: IN_ANY_ORDER.includes(name) ? [...reply].sort() : reply };
  } catch (error: any) {
    // Redis has several wordings of WRONGTYPE.
    return { error: error.message.replace(/^WRONGTYPE.*/, 'WRONGTYPE') as string };
  }
}

/** Each sample with each of its keys in turn sharded: as a hash, and as the type that the command takes. */
function casesOf(samples: string[][]) {
  return samples.flatMap((sample) =>
    sample.flatMap((word, shardedAt) => {
      const type = typeIn(word);
      const types = type === undefined ? [] : COLLECTIONS.filter((each) => each === 'hash' || each === type);
      return types.map((shardedType) => ({ sample, shardedAt, shardedType }));
    }),
  );
}

/** Runs each case through `redis` in database 0, and on plain keys of the same names in database 1. */
async function differences(deployment: Deployment, redis: Redis, samples: string[][], targetPort: number) {
  const creator = withSharding(deployment.connect(), { keys: ['k:*'], shards: 2 });
  const reader = withSharding(deployment.connect(), { keys: ['k:*'] });
  const twin = deployment.connect({ db: 1, enableAutoPipelining: true });
  await twin.set('payload', 'x');
  const literals: Record<string, string | Buffer> = {
    "''": '',
    PORT: String(targetPort),
    PAYLOAD: await twin.dumpBuffer('payload'),
  };
  // A client that has not met the key goes one way, and one that has its layout goes another.
  const cases = casesOf(samples).flatMap((each) =>
    [false, true].map((hasLayout) => ({ ...each, hasLayout })),
  );

  const run = async ({ sample, shardedAt, shardedType, hasLayout }: (typeof cases)[0]) => {
    const name = sample[0]!;
    const id = crypto.randomUUID();
    const keyAt = (at: number) => `k:${id}:${at}`;
    const places = [...sample.keys()].filter((at) => typeIn(sample[at]!));
    for (const at of places) {
      const type = at === shardedAt ? shardedType : typeIn(sample[at]!)!;
      await Promise.all([
        fill(at === shardedAt ? creator : reader, keyAt(at), type),
        fill(twin, keyAt(at), type),
      ]);
    }
    const words = sample.map((word, at) => (places.includes(at) ? keyAt(at) : (literals[word] ?? word)));
    // Half of the calls have their options in lower case, and in Buffers.
    const respelt = (word: string | Buffer) =>
      Buffer.from(/^[A-Z]+$/.test(String(word)) ? String(word).toLowerCase() : word);
    const args = hasLayout ? words.slice(1) : words.slice(1).map(respelt);
    const stateIn = (client: Redis) => Promise.all(places.map((at) => contentsOf(client, keyAt(at))));

    const before = await stateIn(twin);
    if (hasLayout) await redis.type(keyAt(shardedAt));
    const [actual, expected] = await Promise.all([outcomeOf(redis, name, args), outcomeOf(twin, name, args)]);
    const [state, expectedState] = await Promise.all([stateIn(redis), stateIn(twin)]);
    // An option that this server lacks is an error either way.
    const isRefused =
      actual.error?.includes(' is sharded, and ') || (actual.error && expected.error === 'ERR syntax error');
    const isRight = isRefused
      ? isDeepStrictEqual(state, before)
      : isDeepStrictEqual([actual, state], [expected, expectedState]);
    const title = `${sample.join(' ')}, with a sharded ${shardedType} at ${shardedAt}`;
    return isRight ? [] : [`${title}: ${JSON.stringify({ hasLayout, actual, expected, state })}`];
  };
  return (await fanOutOver(cases, run, 16)).flat();
}

/** Commands under names that keyshard has never heard of. */
const RENAMED = ['BITOP', 'BLPOP', 'EVAL_RO', 'GETSET', 'RPUSH'].map(
  (name) => `rename-command ${name} NEW.${name}`,
);

suite('every command', (test) => {
  test.eachNewer('keyshard finds the keys that the server finds', async (deployment) => {
    for (const { title, namesKeys, isOfModule } of await commandsOf(deployment)) {
      const [name = '', ...subcommand] = title;
      const samples = samplesOf(title);
      if (isOfModule && samples.length === 0) continue;
      if (!namesKeys && traitsOf(name as any).isKnown)
        assert.deepEqual(allKeysOf(callOf(name, [...subcommand, 'a', 'b'])), [], name);
      if (!namesKeys) continue;
      assert.ok(traitsOf(name as any).isKnown, `${name} is in no list`);
      assert.ok(samples.length > 0, `${title.join(' ')} has no sample`);
      for (const [, ...words] of samples) {
        const args = words.map((word, at) => (typeIn(word) ? `k${at}` : word.replace(/^''$/, '')));
        const expected = (
          (await deployment.redis.call('COMMAND', 'GETKEYS', name, ...args)) as string[]
        ).sort();
        const lower = args.map((arg) => arg.toLowerCase());
        for (const form of [args, lower, lower.map((arg) => Buffer.from(arg))])
          assert.deepEqual(allKeysOf(callOf(name, form)).sort(), expected, `${name} ${args.join(' ')}`);
      }
    }
  });

  test.eachNewer('on a sharded key each acts as on a plain one, or is refused', async (deployment) => {
    const samples = (await commandsOf(deployment)).flatMap(({ title }) => samplesOf(title));
    const target = await startStandalone();
    try {
      await withProxy(deployment.url, ['--keys', 'k:*'], async (proxy) => {
        for (const redis of [withSharding(deployment.connect(), { keys: ['k:*'] }), proxy.connect()])
          assert.deepEqual(await differences(deployment, redis, samples, target.site.ports[0]!), []);
      });
    } finally {
      await target.stop();
    }
  });

  for (const [kind, start] of [
    ['standalone', () => startStandalone(RENAMED)],
    ['cluster', () => startCluster({ config: RENAMED })],
  ] as const) {
    test.on(
      start,
      `an unknown command never meets a fence, and otherwise works (${kind})`,
      async (deployment) => {
        const [big, plain, other] = ['{t}k:big', '{t}k:plain', '{t}other'];
        await fillHash(deployment.redis, big, 10);
        await split(deployment.redis, big, 4);
        await withProxy(deployment.url, ['--keys', '{t}k:*'], async (proxy) => {
          const informed = [withSharding(deployment.connect(), { keys: ['{t}k:*'] }), proxy.connect()];
          const mayNotAsk = withSharding(await deployment.connectAs('~* +@all -command'), {
            keys: ['{t}k:*'],
          });
          for (const redis of [mayNotAsk, ...informed]) {
            await redis.set(other, 'x');
            const before = await digest(deployment);
            for (const [name, ...args] of [
              ['NEW.GETSET', big, 'x'],
              ['NEW.BITOP', 'OR', big, other],
              ['NEW.BITOP', 'OR', other, other, big],
              ['NEW.EVAL_RO', "return redis.call('GET', KEYS[1])", '1', big],
            ] as [string, ...string[]][]) {
              await assert.rejects(redis.call(name, ...args), /is sharded, and NEW/);
              await assert.rejects(
                redis
                  .multi()
                  .del(other)
                  .call(name, ...args)
                  .exec(),
                /is sharded, and NEW/,
              );
            }
            assert.deepEqual(await digest(deployment), before);
            assert.deepEqual(
              await Promise.all([
                redis.call('NEW.BITOP', 'OR', plain, other),
                redis.get(plain),
                redis.del(plain),
              ]),
              [1, 'x', 1],
            );
          }
          for (const redis of informed) {
            const popped = redis.call('NEW.BLPOP', plain, 0);
            await until('the pop blocks', async () =>
              (await deployment.onPrimaries((admin) => admin.info('clients')))
                .join()
                .includes('blocked_clients:1'),
            );
            await deployment.redis.lpush(plain, 'late');
            assert.deepEqual(await popped, [plain, 'late']);
            // Here the sharded key's name is only a value.
            assert.equal(await redis.call('NEW.RPUSH', plain, big), 1);
            assert.equal(await redis.lpop(plain), big);
          }
        });
      },
    );
  }
});
