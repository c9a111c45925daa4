import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { abortMove, cleanupKey, planSplit, ShardedHash, splitKey } from '../../src';
import { digest, fillHash, rejects, split, SPREAD } from '../support/data';
import { ROOT } from '../support/paths';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';

suite('checks before a move', (test) => {
  test.both('too little memory on one node', async (deployment) => {
    await fillHash(deployment.redis, 'h', 30_000, () => 'x'.repeat(100));
    const node = deployment.servers.at(-1)!;
    await node.admin.config(
      'SET',
      'maxmemory',
      Math.ceil((Number(await node.info('used_memory')) + 1_000_000) / 0.9),
    );
    const before = await digest(deployment);
    await rejects(
      split(deployment.redis, 'h', 3, { ...SPREAD, oldCopy: 'keep' }),
      'MOVE_REFUSED',
      /second copy needs about .* MB.*Raise maxmemory/,
    );
    assert.deepEqual(await digest(deployment), before);
    // That is room enough for a move in place.
    if (!deployment.redis.isCluster) assert.equal((await split(deployment.redis, 'h', 3)).shards, 3);
  });

  test.cluster(
    'a cluster that is rebalancing, through which a plain key keeps working',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([fillHash(redis, 'h', 10), fillHash(redis, 'other', 10)]);
      const finish = await beginSlotMigration(deployment, await redis.cluster('KEYSLOT', 'h'), 0);
      try {
        await rejects(split(redis, 'other', 3), 'MOVE_REFUSED', /rebalancing/);
        assert.equal(await new ShardedHash(deployment.connect(), 'h').hset('f1', 'new'), 0);
      } finally {
        await finish();
      }
    },
  );

  test.both('missing ACL rights', async (deployment) => {
    await Promise.all([fillHash(deployment.redis, 'h', 10), fillHash(deployment.redis, '{app}:h', 10)]);
    const before = await digest(deployment);
    const cases = [
      ['h', '~* +@all -rename', /RENAME/],
      ['h', '~* +@all -smismember', /SMISMEMBER/],
      ['h', '~h +@all', /lacks a right/],
      ['h', '~* +@all -eval -evalsha', /lacks a right/],
      ['{app}:h', '~{app}:* +@all', /on \{\d+\}\{app\}:h/],
    ] as const;
    for (const [key, rules, message] of cases)
      await rejects(split(await deployment.connectAs(rules), key, 4), 'MOVE_REFUSED', message);
    assert.deepEqual(await digest(deployment), before);
  });

  test.both('the rights that the runbook lists are enough', async (deployment) => {
    const rules = /ACL SETUSER keyshard on >\S+ ([^`]+)```/.exec(
      readFileSync(join(ROOT, 'docs/runbook.md'), 'utf8'),
    )![1]!;
    const redis = await deployment.connectAs(rules);
    await fillHash(deployment.redis, 'user:online', 1000);
    await deployment.redis.expire('user:online', 1000);
    const notices: string[] = [];
    for (const shards of [4, 1])
      await split(redis, 'user:online', shards, {
        onNotice: (notice) => notices.push(notice),
        allowDirectCalls: shards === 1,
      });
    await abortMove(redis, 'user:online').then(() => cleanupKey(redis, 'user:online'));
    assert.deepEqual(
      [
        notices.filter((notice) => !notice.startsWith('Backing off')),
        await deployment.redis.hlen('user:online'),
      ],
      [[], 1000],
    );
  });

  test.standalone('blocked commands cost only their checks, and are named', async (deployment) => {
    await fillHash(deployment.redis, 'h', 1000);
    const managed = await deployment.connectAs('~* +@all -config -memory -object -wait -debug');
    await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
    await rejects(planSplit(managed, 'h', { shards: 4 }), 'MAY_EVICT');
    await deployment.configure('maxmemory-policy', 'noeviction');

    const [notices, blind] = [[] as string[], await deployment.connectAs('~* +@all -@dangerous -object')];
    await splitKey(blind, 'h', { shards: 4, onNotice: (notice) => notices.push(notice) });
    for (const unchecked of [
      /CONFIG is blocked/,
      /eviction policy/,
      /Free memory/,
      /wait for replicas/,
      /cannot tell whether old code/,
    ])
      assert.match(notices.join('\n'), unchecked);
    await rejects(
      new ShardedHash(blind, 'new', { shards: 2 }).hset('f', 'v'),
      'MAY_EVICT',
      /assumeNoEviction/,
    );
    assert.equal(
      await new ShardedHash(blind, 'new', { shards: 2, assumeNoEviction: true }).hset('f', 'v'),
      1,
    );
  });
});
