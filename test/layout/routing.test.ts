import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { connectionOf } from '../../src/adapters/connection-of';
import { KeyPattern } from '../../src/layout/key-pattern';
import { KeyNames, parseCompanion } from '../../src/layout/names';
import { hashField, MAX_SHARDS, shardOf, shardSlot } from '../../src/layout/routing';
import { toBuffer, toBytes } from '../../src/redis/bytes';
import { slotOf, tagFor } from '../../src/redis/slots';
import { ROOT } from '../support/paths';
import { awkwardKey, check } from '../support/properties';
import { suite } from '../support/suite';

const shardCount = fc.oneof(fc.integer({ min: 1, max: 9 }), fc.integer({ min: 1, max: MAX_SHARDS }));
const shard = fc
  .record({ id: fc.constantFrom('c2', '0123456789ab', '0123456789abr'), shards: shardCount, seed: fc.nat() })
  .map(({ id, shards, seed }) => ({ generation: { id, shards }, index: seed % shards }));

suite('routing', (test) => {
  test('equals the reference MurmurHash3 x86_32 over UTF-8', () => {
    const vectors = {
      '': 0,
      hello: 0x248bfa47,
      用户: 0xdb73a310,
      张三: 0x5f3ea9b0,
      é: 0x10110787,
      '😀': 0xbeb42efa,
    };
    for (const [field, hash] of Object.entries(vectors)) assert.equal(hashField(toBytes(field)), hash, field);
  });

  test('is in range, and the same for text and for its bytes', () =>
    check(
      fc.property(fc.string({ unit: 'binary' }), shardCount, (field, shards) => {
        const index = shardOf(toBytes(field), shards);
        assert.ok(Number.isInteger(index) && index >= 0 && index < shards);
        assert.equal(shardOf(toBytes(Buffer.from(field)), shards), index);
      }),
    ));

  test('is even for Chinese, numeric and sequential fields', () => {
    const families = [
      (i: number) => String.fromCharCode(0x4e00 + i),
      (i: number) => String(i * 1024),
      (i: number) => `user:${i}`,
    ];
    return check(
      fc.property(
        fc.constantFrom(...families),
        fc.oneof(fc.constantFrom(256, 1024), fc.integer({ min: 2, max: 1024 })),
        (fieldAt, shards) => {
          const sizes = new Array(shards).fill(0);
          for (let i = 0; i < 20_992; i++) sizes[shardOf(toBytes(fieldAt(i)), shards)]++;
          const mean = 20_992 / shards;
          const chiSquared = sizes.reduce((total, size) => total + (size - mean) ** 2 / mean, 0);
          assert.ok(chiSquared < shards + 5 * Math.sqrt(2 * shards), `chi-squared is ${chiSquared}`);
        },
      ),
      30,
    );
  });

  test('spaces shards evenly over the slots', () =>
    check(
      fc.property(fc.nat(16_383), shardCount, fc.nat(), (keySlot, shards, seed) => {
        const index = seed % shards;
        const gap =
          (shardSlot(keySlot, shards, (index + 1) % shards) - shardSlot(keySlot, shards, index) + 16_384) %
          16_384;
        assert.ok(shards === 1 || Math.abs(gap - 16_384 / shards) < 1);
      }),
    ));

  test('a name leads back to one key, generation and shard, so no two share it', () =>
    check(
      fc.property(awkwardKey, shard, (key, { generation, index }) => {
        const names = new KeyNames(toBytes(key));
        const { data, gate, frozen, touched, count } = names.shardKeys(generation, index);
        for (const [role, name] of Object.entries({ data, gate, frozen, touched, count })) {
          const suffix = `${generation.id}:${index}${role === 'data' ? '' : `:${role}`}`;
          assert.deepEqual(parseCompanion(name), { key: toBytes(key), suffix });
        }
        assert.deepEqual(parseCompanion(names.manifest), { key: toBytes(key), suffix: 'manifest' });
      }),
      3000,
    ));

  test('a key that looks like a tagged form of another keeps its own names', () => {
    const bare = new KeyNames(toBytes('a'));
    assert.notEqual(new KeyNames(toBytes(`a{${tagFor(bare.slot)}}`)).manifest, bare.manifest);
  });

  test('names start with the key, or with all of it that comes before a brace', () =>
    check(
      fc.property(awkwardKey, shard, (key, { generation, index }) => {
        assert.ok(
          new KeyNames(toBytes(key)).shard(generation, index).data.startsWith(toBytes(key.split('{')[0]!)),
        );
        assert.ok(new KeyNames(toBytes(`{app}${key}`)).manifest.startsWith(toBytes(`{app}${key}`)));
      }),
    ));

  test.cluster('computed slots equal CLUSTER KEYSLOT for any key and prefix', (deployment) => {
    const { admin } = deployment.servers[0]!;
    const key = fc.oneof(
      awkwardKey,
      fc.string({ unit: 'binary' }),
      fc.uint8Array().map((bytes) => Buffer.from(bytes)),
    );
    return check(
      fc.asyncProperty(awkwardKey, key, shard, async (keyPrefix, name, { generation, index }) => {
        const client = admin.duplicate({ keyPrefix, lazyConnect: true });
        const names = new KeyNames(connectionOf(client).fullKey(name));
        const { slot, data, touched } = names.shardKeys(generation, index);
        const slots = await Promise.all(
          [names.key, names.manifest, data, touched].map((full) => admin.cluster('KEYSLOT', toBuffer(full))),
        );
        assert.deepEqual(toBuffer(names.key), Buffer.concat([Buffer.from(keyPrefix), Buffer.from(name)]));
        assert.deepEqual(slots, [slotOf(names.key), names.slot, slot, slot]);
      }),
      500,
    );
  });

  test.standalone("a key pattern matches what Redis's own does, and those keys' companions", ({ redis }) => {
    const text = (...parts: string[]) =>
      fc.array(fc.constantFrom(...parts), { minLength: 1, maxLength: 4 }).map((chosen) => chosen.join(''));
    const globs = text('a', 'b', '*', '?', '[ab]', '[^a]', '[a-c]', '\\*', '{', '}', '.', '用');
    return check(
      fc.asyncProperty(globs, text('a', 'b', 'c', '*', '{', '}', '.', '用'), async (glob, key) => {
        await redis.multi().flushall().set(key, '').exec();
        const [pattern, { manifest }] = [new KeyPattern(toBytes(glob)), new KeyNames(toBytes(key))];
        const isMatch = (await redis.keys(glob)).length === 1;
        assert.deepEqual(
          [
            pattern.matches(toBytes(key)),
            pattern.matches(manifest) && manifest.startsWith(pattern.coarse.slice(0, -1)),
          ],
          [isMatch, isMatch],
        );
      }),
      1000,
    );
  });

  test('the test vectors in docs/format.md are what the code does', () => {
    const page = readFileSync(join(ROOT, 'docs/format.md'), 'utf8')
      .split('## Test vectors')[1]!
      .split('\n## ')[0]!;
    const rows = page.split('\n').filter((line) => line.startsWith('| `'));
    assert.ok(rows.length >= 6);
    for (const row of rows) {
      const [key, field, shards, hash, index, slot, name] = row
        .split('|')
        .slice(1)
        .map((cell) => cell.trim().replaceAll('`', ''));
      const found = new KeyNames(toBytes(key!)).shard(
        { id: '0123456789ab', shards: Number(shards) },
        shardOf(toBytes(field!), Number(shards)),
      );
      assert.equal(hashField(toBytes(field!)), parseInt(hash!, 16));
      assert.deepEqual(
        [shardOf(toBytes(field!), Number(shards)), found.slot, found.data],
        [Number(index), Number(slot), toBytes(name!)],
      );
    }
  });
});
