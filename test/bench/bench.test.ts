import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { Bench, cleanupKey, planSplit, splitKey } from '../../src';
import { fullestShard } from '../../src/move/plan/memory-model';
import { recommendShards } from '../../src/move/plan/shard-count';
import { scratchFolder } from '../support/children';
import { cli, startCli } from '../support/cli';
import { digest, fillHash, rejects } from '../support/data';
import { check } from '../support/properties';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const LIMITS = { entries: 512, valueBytes: 64 };
const shapeOf = (elements: number, valueBytes: number, type = 'hash'): any => ({
  type,
  elements,
  keyBytes: 10,
  sample: [['field', 'v'.repeat(valueBytes)]],
});

suite('choosing a shard count', (test) => {
  test('leaves room to grow, and packs shards where the values allow', () => {
    assert.deepEqual(
      [
        shapeOf(2_841_902, 55),
        shapeOf(2_841_902, 65),
        shapeOf(2_841_902, 1, 'zset'),
        shapeOf(6000, 55),
        shapeOf(2000, 100_000),
      ].map((shape) =>
        (['auto', 'compact'] as const).map((rule) => recommendShards(shape, LIMITS, rule).shards),
      ),
      [
        [512, 12_288],
        [512, 512],
        [512, 12_288],
        [1, 24],
        [48, 48],
      ],
    );
    assert.match(
      recommendShards(shapeOf(2_841_902, 55), LIMITS, 'compact').reason,
      /listpacks.*hlen will send 12,288 commands/,
    );
    return check(
      fc.property(
        fc.integer({ min: 1, max: 300_000_000 }),
        fc.nat(200),
        (elements, bytes) =>
          fullestShard(elements * 1.5, recommendShards(shapeOf(elements, bytes), LIMITS).shards) < 10_000,
      ),
    );
  });

  test.extended.standalone(
    'the memory forecast is within 15% of what Redis then uses',
    async (deployment) => {
      const { redis } = deployment;
      const used = async () => {
        await until(
          'freeing is over',
          async () => (await deployment.servers[0]!.info('lazyfree_pending_objects')) === '0',
        );
        return Number(await deployment.servers[0]!.info('used_memory_dataset'));
      };
      for (const [key, valueOf] of Object.entries({
        packed: () => 'v'.repeat(55),
        numbers: String,
        long: (at: number) => 'v'.repeat(70 + (at % 200)),
      })) {
        const before = await used();
        await fillHash(redis, key, 100_000, valueOf);
        const { forecast, choices } = await planSplit(redis, key, { shards: 'compact', rehearseMs: 300 });
        assert.equal(choices!.compact.bytes, forecast!.bytesAfter);
        await splitKey(redis, key, { shards: 'compact', allowDirectCalls: true });
        await cleanupKey(redis, key);
        const ratio = forecast!.bytesAfter / ((await used()) - before);
        assert.ok(Math.abs(ratio - 1) < 0.15, `${key}: ${ratio}`);
      }
    },
  );
});

suite('keyshard bench', (test) => {
  test.both('measures each count beside the plain key, and leaves nothing behind', async (deployment) => {
    await fillHash(deployment.redis, 'real', 20_000, () => 'private');
    const [before, page] = [await digest(deployment), join(scratchFolder(), 'bench.html')];
    const { stdout, stderr } = await cli(
      deployment.url,
      'bench',
      '--like',
      'real',
      '--shards',
      '6,96,384',
      '--duration-ms',
      50,
      '--json',
      '--html',
      page,
      '--yes',
    );
    assert.deepEqual(await digest(deployment), before);

    const { size, trials, recommendation } = JSON.parse(stdout);
    assert.deepEqual(
      [size, trials.map((trial: any) => trial.shards), recommendation.shards],
      [20_000, [1, 6, 96, 384], 6],
      stderr,
    );
    assert.deepEqual(
      trials.map((trial: any) => trial.encoding),
      ['hashtable', 'hashtable', 'listpack', 'listpack'],
    );
    const [plain, , packed] = trials;
    assert.ok(
      plain.fullestShard === 20_000 &&
        packed.fullestShard < 270 &&
        packed.memoryBytes < plain.memoryBytes / 2,
    );
    assert.ok(packed.nodes.every(({ share }: any) => Math.abs(share - 1 / deployment.servers.length) < 0.05));
    assert.ok(
      [
        packed.reads.perSecond,
        packed.writes.p99Ms,
        packed.readShardMs,
        packed.deleteShardMs,
        packed.hlenMs,
      ].every((figure) => figure > 0),
    );
    assert.match(readFileSync(page, 'utf8'), /Recommended: 6 shards[^]*class="bar marked"/);
    assert.doesNotMatch(readFileSync(page, 'utf8') + stdout, /private|<script|https?:/);
  });

  test.standalone('removes its data on Ctrl-C', async (deployment) => {
    const bench = startCli(deployment.url, [
      'bench',
      '--size',
      5000,
      '--shards',
      8,
      '--duration-ms',
      300,
      '--yes',
    ]);
    await until('shards exist', async () => (await deployment.keys()).length > 5);
    bench.child.kill('SIGINT');
    assert.deepEqual([(await bench.result).code, await deployment.keys()], [1, []]);
  });

  test.standalone('checks memory first, and does not stall the server', async (deployment) => {
    await deployment.configure('maxmemory', '50mb');
    await rejects(Bench.prepare(deployment.redis, { size: 1_000_000 }), 'MOVE_REFUSED', /smaller --size/);
    await rejects(Bench.prepare(deployment.redis, {}), 'INVALID_ARGUMENT', /--like/);
    await rejects(Bench.prepare(deployment.redis, { size: 1e9 }), 'INVALID_ARGUMENT', /50,000,000/);
    const { trials } = await (
      await Bench.prepare(deployment.redis, { size: 100_001, shards: [1], durationMs: 10 })
    ).run();
    assert.deepEqual([trials[0]!.readShardMs, trials[0]!.deleteShardMs], [null, null]);
  });
});
