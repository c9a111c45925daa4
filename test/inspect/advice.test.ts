import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { scanKeys } from '../../src';
import { scratchFolder } from '../support/children';
import { cli } from '../support/cli';
import { fillHash } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';

const LIMITS = { maxElements: 20 };

suite("scan's advice", (test) => {
  test.both("libraries' keys get their own remedies, and look-alikes do not", async ({ redis }) => {
    const owners = {
      'bull:mail:completed': 'BullMQ',
      '{jobs}:mail:failed': 'BullMQ',
      'bull:old:completed': 'Bull',
      'app:queue:default': 'Sidekiq',
      'app:dead': 'Sidekiq',
      'resque:failed': 'Resque',
      celery: 'Celery',
      thumbnails: 'Celery',
      'redisson__timeout__set:{prices}': 'Redisson',
      prices: 'Redisson',
      'spring:session:sessions:expirations': 'Spring Session',
      'orders:completed': undefined,
      schedule: undefined,
      'bulletin:board': undefined,
    };
    for (const key of Object.keys(owners)) await fillHash(redis, key, 30);
    for (const key of [
      'bull:mail:meta',
      '{jobs}:mail:meta',
      'bull:old:id',
      'app:stat:processed',
      '_kombu.binding.thumbnails',
    ])
      await redis.set(key, 1);
    const { bigKeys } = await scanKeys(redis, LIMITS);
    assert.deepEqual(Object.fromEntries(bigKeys.map(({ key, remedy }) => [key, remedy!.library])), owners);
    for (const { remedy } of bigKeys)
      assert.equal(remedy!.migration, remedy!.library ? undefined : 'shardHash');
  });

  test.standalone('a big JSON object among its like is offered splitObjects, once', async (deployment) => {
    const { redis, url } = deployment;
    const object = (size: number) => JSON.stringify({ price: 1, text: 'x'.repeat(size) });
    await redis.mset(
      'product:1',
      object(10),
      'product:2',
      object(2e6),
      'product:3',
      object(2e6),
      'config:all',
      object(2e6),
      'config:name',
      'shop',
    );
    await deployment.configure('slowlog-log-slower-than', 0);
    await fillHash(redis, 'logs:1', 20_000);
    await deployment.configure('slowlog-log-slower-than', 10_000);
    const dir = scratchFolder();
    const { stdout } = await cli(
      url,
      'scan',
      '--emit-migrations',
      dir,
      '--ignore',
      'logs:*',
      '--ignore',
      'none',
    );
    const sources = readdirSync(dir).map((file) =>
      /default (\w+)\(\{\s+(.*),/
        .exec(readFileSync(join(dir, file), 'utf8'))!
        .slice(1)
        .join(' '),
    );
    assert.deepEqual(sources.sort(), ['chunkString key: "config:all"', 'splitObjects prefix: "product"']);
    assert.match(stdout, /3 over a limit/);
    assert.doesNotMatch(stdout, /logs:1/);
  });

  test.standalone(
    'a bitmap or a HyperLogLog is not offered chunks, and a document is',
    async ({ redis, url }) => {
      const noise = Buffer.from(
        Array.from({ length: 600_000 }, (_, at) => Math.imul(at + 1, 2654435761) >>> 24),
      );
      await Promise.all([
        redis.setbit('sparse', 5e6, 1),
        redis.set('dense', noise),
        redis.set('full', Buffer.alloc(600_000, 0xff)),
        redis.pfadd('visitors', ...Array.from({ length: 20_000 }, (_, at) => at)),
        redis.set('text', '用户 é\n'.repeat(60_001)),
        redis.set('zipped', gzipSync(noise, { level: 0 })),
      ]);
      const { bigKeys } = await scanKeys(redis, { maxStringBytes: 10_000 });
      const remedies = Object.fromEntries(
        bigKeys.map(({ key, remedy }) => [
          key,
          remedy!.migration ?? /bitmap|HyperLogLog/.exec(remedy!.text)![0],
        ]),
      );
      assert.deepEqual(remedies, {
        sparse: 'bitmap',
        dense: 'bitmap',
        full: 'bitmap',
        visitors: 'HyperLogLog',
        text: 'chunkString',
        zipped: 'chunkString',
      });
      const folder = scratchFolder();
      await cli(url, 'scan', '--max-string-bytes', '10kB', '--emit-migrations', folder);
      assert.deepEqual(
        readdirSync(folder)
          .map((file) => file.split('-')[1])
          .sort(),
        ['text', 'zipped'],
      );

      const byHand = migrator(
        redis,
        migrationFolder(`chunkString({ key: 'visitors' })`, `chunkString({ key: 'sparse' })`),
      );
      assert.match((await byHand.plan())[1]!.others[0]!.summary, /If it is a bitmap, leave it/);
      assert.match((await byHand.up({ step: 1 }))[0]!.skipped[0]!.reason, /HyperLogLog/);
      assert.ok((await redis.pfcount('visitors')) > 19_000);
    },
  );

  test.both(
    'text is not offered chunks if its server shows that it may be changed in place',
    async (deployment) => {
      const { redis } = deployment;
      const ages = Buffer.from(Array.from({ length: 600_000 }, (_, at) => 32 + ((at * 7) % 60)));
      await redis.set('{t}ages', ages);
      await redis.set('{t}log', '{"événement":1}\n'.repeat(40_000));
      await redis.set('{t}json', JSON.stringify([{ text: 'x'.repeat(600_000) }]));
      const offeredChunks = async (client = redis) => {
        const { bigKeys } = await scanKeys(client, { maxStringBytes: 10_000 });
        const offered = bigKeys.filter(({ remedy }) => remedy!.migration === 'chunkString');
        return offered.map(({ key }) => key).sort();
      };
      assert.deepEqual(await offeredChunks(), ['{t}ages', '{t}json', '{t}log']);
      assert.deepEqual(await offeredChunks(await deployment.connectAs('~* +@all -info')), ['{t}json']);
      await redis.bitfield('{t}ages', 'INCRBY', 'u8', '#7', 1);
      assert.deepEqual(await offeredChunks(), ['{t}json', '{t}log']);
      await redis.append('{t}log', '{"événement":2}\n');
      assert.deepEqual(await offeredChunks(), ['{t}json']);

      const calls = ['ages', 'log'].map((name) => `chunkString({ key: '{t}${name}' })`);
      const [ofAges, ofLog] = await migrator(redis, migrationFolder(...calls)).plan();
      assert.match(ofAges!.others[0]!.summary, /If it is a bitmap, leave it/);
      assert.match(ofLog!.others[0]!.summary, /If it gets APPEND or SETRANGE, leave it/);
    },
  );

  test.standalone("split tells nobody to cut a queue, and knows a library's keys", async ({ redis, url }) => {
    await Promise.all([
      redis.rpush('jobs', 1),
      redis.rpush('bull:mail:wait', 1),
      redis.zadd('bull:mail:delayed', 1, 1),
    ]);
    const dryRun = (key: string) => cli(url, 'split', key, '--shards', 4, '--rehearse', 0, '--dry-run');
    const [own, waiting, delayed] = await Promise.all([
      dryRun('jobs'),
      dryRun('bull:mail:wait'),
      dryRun('bull:mail:delayed'),
    ]);
    assert.match(own.stderr, /A queue needs more consumers, and would lose work if it were cut/);
    assert.match(waiting.stderr, /is BullMQ's, and cannot be split\..*add workers/);
    assert.doesNotMatch(waiting.stderr, /boundList/);
    assert.match(delayed.stdout, /looks like a key of BullMQ, which this would break/);
  });

  test.standalone("users' numbered keys are not taken for shards", async ({ redis }) => {
    for (let id = 0; id < 30; id++)
      await Promise.all([
        fillHash(redis, `cart:${id}`, id === 7 ? 500 : 3),
        fillHash(redis, `friends:${id}`, 10 + 10 * id),
      ]);
    const report = await scanKeys(redis, { maxElements: 400 });
    assert.deepEqual([report.shardedKeys, report.bigKeys.map(({ key }) => key)], [[], ['cart:7']]);
    assert.ok(report.topByElements.every(({ layout }) => layout === 'plain'));
  });

  test.standalone('the page marks offenders, and shows their TTL and remedy', async ({ redis, url }) => {
    await Promise.all([
      fillHash(redis, 'cart:1', 30),
      fillHash(redis, 'cart:2', 3),
      redis.expire('cart:1', 7200),
    ]);
    const file = join(scratchFolder(), 'report.html');
    await cli(url, 'scan', '--max-elements', 20, '--html', file);
    const page = readFileSync(file, 'utf8');
    assert.deepEqual(
      Array.from(page.matchAll(/class="tile (marked)?" title="(\S+):/g), ([, mark, label]) => [label, mark]),
      [
        ['cart:1', 'marked'],
        ['cart:*', undefined],
      ],
    );
    assert.match(page, /cart:1<.*>120 min<.*Shard it with shardHash/);
  });
});
