import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFileSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { keyStatus, ShardedHash } from '../../src';
import { adopt, kill, scratchFolder } from '../support/children';
import { cli, startCli } from '../support/cli';
import { elementsMoved, digest, fillHash, rejects } from '../support/data';
import { migrationFolder, migrator, sourceOf } from '../support/migrations';
import { compiled } from '../support/paths';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const shard = (key: string, shards = 4) => `shardHash({ key: '${key}', shards: ${shards} })`;
const names = (outcomes: { name: string }[]) => outcomes.map(({ name }) => name).join();

suite('migrations', (test) => {
  test.both('go up and down by --to and --step, and a second up does nothing', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'a', 500);
    const migrations = migrator(redis, migrationFolder(shard('a'), shard('a', 8), shard('new')));
    const shardsOf = async (key: string) => (await keyStatus(redis, key)).shards;

    assert.equal(names(await migrations.up({ step: 1 })), '1');
    assert.equal(names(await migrations.up({ to: '2.ts' })), '2');
    assert.deepEqual(
      (await migrations.status()).map(({ state }) => state),
      ['applied', 'applied', 'pending'],
    );
    assert.equal(names(await migrations.up()), '3');
    assert.deepEqual([await shardsOf('a'), await shardsOf('new')], [8, 4]);
    const before = await digest(deployment);
    assert.deepEqual([await migrations.up(), await digest(deployment)], [[], before]);

    assert.equal(names(await migrations.cleanup()), '1,2,3');
    assert.equal(names(await migrations.down()), '3');
    assert.equal(names(await migrations.down({ to: '2' })), '2');
    assert.equal(await shardsOf('a'), 4);
    assert.equal(names(await migrations.down({ to: 0 })), '1');
    assert.deepEqual(await redis.hgetall('a'), contents);
    await migrations.cleanup();
    assert.deepEqual([await deployment.keys('keyshard:*'), await deployment.keys('*:frozen')], [[], []]);
    await rejects(migrations.up({ to: '9' }), 'INVALID_ARGUMENT', /no migration named/);
  });

  test.both(
    'shardHash takes a pattern and a minimum size, under a key prefix, and plan writes nothing',
    async (deployment) => {
      const redis = deployment.connect({ keyPrefix: 'app[1]:' });
      await Promise.all([
        fillHash(redis, 'cart:big', 12_000),
        fillHash(redis, 'cart:{mid}', 100),
        fillHash(redis, 'cart:small', 99),
        fillHash(redis, 'other', 200),
        redis.set('cart:text', 'x'),
      ]);
      const migrations = migrator(
        redis,
        migrationFolder("shardHash({ match: 'cart:*', minSize: 100, shards: 6 })"),
      );
      const before = await digest(deployment);
      const { splits } = (await migrations.plan())[0]!;
      assert.deepEqual(await digest(deployment), before);
      const { elements, fullestShard, bytesDuring, bytesAfter, nodes } = splits.find(
        ({ key }) => key === 'app[1]:cart:big',
      )!.forecast!;
      assert.deepEqual([splits.length, elements, nodes.length], [2, 12_000, deployment.servers.length]);
      assert.ok(fullestShard > 2000 && fullestShard < 2200 && bytesDuring > bytesAfter);

      await migrations.up();
      const types = () =>
        Promise.all(['cart:big', 'cart:{mid}', 'cart:small', 'other'].map((key) => redis.type(key)));
      assert.deepEqual(await types(), ['string', 'string', 'hash', 'hash']);
      await migrations.down();
      assert.deepEqual(await types(), ['hash', 'hash', 'hash', 'hash']);
    },
  );

  test.both('two runs at once apply, and revert, each migration once', async (deployment) => {
    await Promise.all([fillHash(deployment.redis, 'a', 2000), fillHash(deployment.redis, 'b', 2000)]);
    const dir = migrationFolder(shard('a'), shard('b'));
    const runs = [1, 2].map(() => migrator(deployment.connect(), dir));
    assert.equal(names((await Promise.all(runs.map((run) => run.up()))).flat()), '1,2');
    assert.equal(names((await Promise.all(runs.map((run) => run.down()))).flat()), '2');
  });

  test.standalone('a killed up resumes, or is reverted', async ({ url, redis }) => {
    for (const [next, shards] of [
      ['up', 4],
      ['down', 1],
    ] as const) {
      const contents = await fillHash(redis, next, 5000);
      const flags = [
        '--dir',
        migrationFolder(shard(next)),
        '--ledger',
        `ledger:${next}`,
        '--yes',
        '--allow-direct-calls',
      ];
      const first = startCli(url, ['migrate', 'up', '--rate', 500, ...flags]);
      await until('it is copying', async () => (await elementsMoved(redis, next)) > 0);
      await kill(first.child);
      const second = await cli(url, 'migrate', next, ...flags);
      assert.equal(second.code, 0, second.stderr);
      assert.deepEqual(
        [(await keyStatus(redis, next)).shards, await new ShardedHash(redis, next).hgetall()],
        [shards, contents],
      );
    }
  });

  test.standalone(
    'an edited or missing file is reported, and other line endings are no edit',
    async ({ url, redis }) => {
      const dir = migrationFolder(shard('a'), shard('b'));
      const file = join(dir, '1.ts');
      await migrator(redis, dir).up({ step: 1 });
      writeFileSync(file, `\ufeff${readFileSync(file, 'utf8').replaceAll('\n', '\r\n')}`);
      assert.equal((await migrator(redis, dir).status())[0]!.edited, false);

      appendFileSync(file, '// later');
      await rejects(migrator(redis, dir).up(), 'MIGRATION_EDITED', /^1 changed/);
      const status = await cli(url, 'migrate', 'status', '--dir', dir);
      assert.deepEqual(
        [status.code, /^1 .*EDITED/m.test(status.stdout), await redis.exists('b')],
        [1, true, 0],
      );
      await migrator(redis, dir, { acceptEdits: true }).up();
      assert.equal((await migrator(redis, dir).status())[0]!.edited, false);

      rmSync(join(dir, '2.ts'));
      assert.equal((await migrator(redis, dir).status())[1]!.fileMissing, true);
      await rejects(migrator(redis, dir).down(), 'BAD_MIGRATION', /Put the file back/);
    },
  );

  test.standalone('files load in ESM and CommonJS projects with nothing installed', async ({ url }) => {
    const typed = `import { shardHash, type Migration } from 'keyshard';\r\nimport { shards } from './_shared';\r\nconst m: Migration = shardHash({ key: '用户', shards });\r\nexport default m;\r\n`;
    const required = `const { shardHash } = require('keyshard');\nmodule.exports = ${shard('a')};`;
    for (const type of ['module', 'commonjs']) {
      const cwd = scratchFolder();
      mkdirSync(join(cwd, 'migrations'));
      writeFileSync(join(cwd, 'package.json'), JSON.stringify({ type }));
      const files = {
        '1.ts': `\ufeff${typed}`,
        '2.js': type === 'module' ? sourceOf(shard('a')) : required,
        '3.mjs': sourceOf(shard('a')),
        '4.cjs': `\ufeff${required}`,
        '5.mts': typed,
        '_shared.ts': 'export const shards: number = 2;',
        'types.d.ts': '?',
        'notes.md': '?',
      };
      for (const [name, text] of Object.entries(files)) writeFileSync(join(cwd, 'migrations', name), text);
      const { stdout, stderr } = await startCli(url, ['migrate', 'plan', '--json'], { cwd }).result;
      assert.equal(stderr, '');
      const { migrations } = JSON.parse(stdout);
      assert.deepEqual([names(migrations), migrations[0].summary], ['1,2,3,4,5', '用户 into 2 shards']);
    }
  });

  test.standalone('a broken file is named, with the cause, before anything runs', async (deployment) => {
    const broken: [string | Buffer, RegExp][] = [
      ['export default shardHash({', /Unexpected token/],
      ['export default {};', /not a migration/],
      ['', /not a migration/],
      ["import './absent';", /absent/],
      [sourceOf(shard('a', 0)), /shards must be/],
      [sourceOf("shardHash({ key: 'a', shard: 4 })"), /no option "shard"/],
      [sourceOf("boundList({ key: 'a', max: 5 })"), /keep must be/],
      [Buffer.from(`\ufeff${sourceOf(shard('a'))}`, 'utf16le'), /UTF-8/],
      [Buffer.from(sourceOf(shard('café')), 'latin1'), /UTF-8/],
    ];
    for (const [text, cause] of broken) {
      const dir = migrationFolder(shard('first'));
      writeFileSync(join(dir, '2-broken.ts'), text);
      await rejects(
        migrator(deployment.redis, dir).up(),
        'BAD_MIGRATION',
        new RegExp(`2-broken\\.ts: .*${cause.source}`),
      );
    }
    assert.deepEqual(await deployment.keys(), []);
  });

  test.standalone('create writes a file that runs once it is filled in', async ({ url, redis }) => {
    const dir = join(scratchFolder(), 'new');
    const { path } = JSON.parse(
      (await cli(undefined, 'migrate', 'create', 'bound feed', '--kind', 'boundList', '--dir', dir, '--json'))
        .stdout,
    );
    assert.match(path, /\/\d{14}-bound-feed\.ts$/);
    const unfilled = await cli(url, 'migrate', 'up', '--dir', dir, '--yes');
    assert.deepEqual([unfilled.code, /key is empty/.test(unfilled.stderr)], [2, true]);

    writeFileSync(
      path,
      readFileSync(path, 'utf8').replace("key: ''", "key: 'feed'").replace("keep: ''", "keep: 'head'"),
    );
    await redis.lpush('feed', '\x1b[2Joldest', ...Array.from({ length: 150 }, (_, at) => at));
    const { stdout } = await cli(url, 'migrate', 'up', '--dir', dir, '--yes');
    assert.match(stdout, /51 go[^]*head \(kept\) +"149"[^]*tail \(goes\) .*"\\x1b\[2Joldest"/);
    assert.equal(await redis.llen('feed'), 100);
  });

  test.standalone('a ledger in format 1 opens, and a newer one is refused', async ({ redis }) => {
    const dir = migrationFolder(shard('a'));
    const entry =
      '"kind":"shardHash","checksum":"140c224cdd27615ea2b18cb8f83923e02f6ce58328aa0158ece334c671dc172a","state":"applied","cleanup":"due","at":1';
    await redis.hset('keyshard:migrations', '1', `{"format":1,${entry}}`);
    assert.deepEqual(await migrator(redis, dir).status(), [
      {
        name: '1',
        kind: 'shardHash',
        state: 'applied',
        awaitsCleanup: true,
        edited: false,
        fileMissing: false,
        at: 1,
      },
    ]);
    await redis.hset('keyshard:migrations', '1', `{"format":2,${entry}}`);
    await rejects(migrator(redis, dir).status(), 'NEWER_FORMAT');
  });

  test.standalone('those that free memory run on a server that refuses writes', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'a', 50);
    await Promise.all([
      redis.rpush('log', 1, 2, 3),
      ...[1, 2, 3].map((n) => redis.xadd('events', '*', 'n', n)),
    ]);
    const calls = [
      "shardHash({ match: 'a*', shards: 2, together: false })",
      "trimStream({ key: 'events', maxLength: 1 })",
      "boundList({ key: 'log', max: 1, keep: 'head' })",
    ];
    const migrations = migrator(redis, migrationFolder(...calls));
    await migrations.up({ step: 1 });
    await deployment.configure('maxmemory', 1);
    await migrations.up();
    await migrations.maintain({ retentionMs: 0 });
    assert.deepEqual(
      [
        await redis.xlen('events'),
        await redis.llen('log'),
        (await keyStatus(redis, 'a')).copiesAwaitingCleanup,
      ],
      [1, 1, 0],
    );
  });

  test.standalone('down reverts nothing that came after its question', async ({ redis, url }) => {
    const dir = migrationFolder(shard('a'), shard('b'));
    await migrator(redis, dir).up({ step: 1 });
    const inTerminal = [
      '-c',
      'import pty, sys; pty.spawn(sys.argv[1:])',
      process.execPath,
      compiled('src/cli/main'),
    ];
    const child = adopt(spawn('python3', [...inTerminal, 'migrate', 'down', '--dir', dir, '--url', url]));
    let output = '';
    child.stdout.on('data', (chunk) => (output += String(chunk)));
    await until('it asks', () => output.includes('Go ahead?'));
    await migrator(redis, dir).up();
    child.stdin.write('y\n');
    await once(child, 'close');
    assert.match(output, /Another run has changed the ledger.*Nothing was changed/);
    assert.deepEqual(
      (await migrator(redis, dir).status()).map(({ state }) => state),
      ['applied', 'applied'],
    );
  });
});
