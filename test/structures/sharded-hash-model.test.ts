import assert from 'node:assert/strict';
import fc from 'fast-check';
import { ShardedHash } from '../../src';
import { checkAgainstRawKey, type Model, sameOutcome } from '../support/collection-model';
import { collect } from '../support/data';
import { suite } from '../support/suite';

const field = fc.constantFrom('a', 'b', 'c', 'd', 'e', '', '用户', '__proto__', 7);
const value = fc.constantFrom(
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
const some = <T>(item: fc.Arbitrary<T>) => fc.array(item, { minLength: 1, maxLength: 6 });
const named = (...methods: string[]) => fc.constantFrom(...methods);

function pairsOf(flat: string[]) {
  return flat.flatMap((item, index) => (index % 2 === 0 ? [[item, flat[index + 1]]] : []));
}

const model: Model = {
  wrap: (redis, key, options) => new ShardedHash(redis, key, options),
  calls: fc.oneof(
    { weight: 6, arbitrary: fc.tuple(named('hset', 'hsetnx'), field, value) },
    {
      weight: 4,
      arbitrary: fc.tuple(
        named('hset', 'hmset'),
        some(fc.tuple(field, value)).map((pairs) => pairs.flat()),
      ),
    },
    { weight: 9, arbitrary: fc.tuple(named('hget', 'hdel', 'hexists', 'hstrlen'), field) },
    { weight: 4, arbitrary: fc.tuple(named('hmget', 'hmget', 'hdel'), some(field)) },
    { weight: 4, arbitrary: fc.tuple(named('hincrby'), field, fc.integer({ min: -9, max: 9 })) },
    { weight: 1, arbitrary: fc.tuple(named('hincrbyfloat'), field, fc.constantFrom(0.5, '1e2')) },
    { weight: 1, arbitrary: fc.tuple(named('hrandfield'), fc.integer({ min: -12, max: 12 })) },
    {
      weight: 4,
      arbitrary: fc.tuple(
        named('hlen', 'hlen', 'hlen', 'hgetall', 'hgetall', 'hscan', 'entries', 'hkeys', 'ttl', 'clear'),
      ),
    },
  ),
  everything: ['hgetall'],
  special: {
    async hincrby(hash, raw, ...args) {
      // Past 2^53 ioredis rounds in its own way; the stored value is compared exactly by other calls.
      const rounded = (reply: number) => (Number.isSafeInteger(reply) ? reply : reply.toPrecision(12));
      await sameOutcome(hash.hincrby(...args).then(rounded), raw('hincrby', ...args).then(rounded));
    },
    async clear(hash, raw) {
      await Promise.all([hash.clear(), raw('del')]);
    },
    async hkeys(hash, raw) {
      assert.deepEqual((await hash.hkeys()).sort(), (await raw('hkeys')).sort());
      assert.deepEqual((await hash.hvals()).sort(), (await raw('hvals')).sort());
    },
    async entries(hash, raw) {
      assert.deepEqual(Object.fromEntries(await collect<any>(hash.entries())), await raw('hgetall'));
    },
    async hscan(hash, raw) {
      const found = [];
      let cursor = '0';
      do {
        const page = await hash.hscan(cursor, 'MATCH', '[a-d]', 'COUNT', 1);
        found.push(...pairsOf(page[1]));
        cursor = page[0];
      } while (cursor !== '0');
      assert.deepEqual(
        Object.fromEntries(found),
        Object.fromEntries(pairsOf((await raw('hscan', 0, 'MATCH', '[a-d]'))[1])),
      );
    },
    async hrandfield(hash, raw, count) {
      const [pairs, all] = [pairsOf(await hash.hrandfield(count, 'WITHVALUES')), await raw('hgetall')];
      assert.equal(pairs.length, (await raw('hrandfield', count)).length);
      for (const [name, stored] of pairs) assert.equal(stored, all[name!]);
      if (count > 0) assert.equal(new Set(pairs.map(([name]) => name)).size, pairs.length);
    },
  },
};

suite('ShardedHash model', (test) => {
  test.both('gives the replies of a raw hash through any move', (deployment) =>
    checkAgainstRawKey(deployment, model, 30),
  );
});
