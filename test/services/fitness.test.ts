// Search modules and Active-Active, imitated by a proxy that gives their documented replies. Neither itself is run.
import assert from 'node:assert/strict';
import { planSplit, ShardedHash, ShardedSet } from '../../src';
import { digest, fillHash, rejects, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { imitate, type Rule } from '../support/imitation';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';

type Reply = string | Reply[] | { [name: string]: Reply };

function encode(reply: Reply, hasMaps: boolean): string {
  if (typeof reply === 'string') return `$${reply.length}\r\n${reply}\r\n`;
  const items = Array.isArray(reply) ? reply : Object.entries(reply).flat();
  const head = hasMaps && !Array.isArray(reply) ? `%${items.length / 2}` : `*${items.length}`;
  return `${head}\r\n${items.map((item) => encode(item, hasMaps)).join('')}`;
}

function answer(reply: Reply, hasMaps = false) {
  return { words: ['PING'], edit: () => encode(reply, hasMaps) };
}

function indexOn(prefixes: string[], type = 'HASH') {
  return { index_name: 'idx', index_definition: { key_type: type, prefixes, default_score: '1' } };
}

function search(info: Reply, hasMaps = false): Rule {
  return ([name]) =>
    (name === 'FT._LIST' && answer(['idx'])) || (name === 'FT.INFO' && answer(info, hasMaps));
}

function behind(deployment: Deployment, rule: Rule, work: (redis: any) => Promise<unknown>, options = {}) {
  return imitate(deployment.site.ports[0]!, rule, (port) => work(deployment.connect({ port, ...options })));
}

async function refusalOf(redis: any, call: string) {
  return (await migrator(redis, migrationFolder(call)).plan())[0]!.refusal ?? '';
}

suite('an imitation of a search index', (test) => {
  test.standalone('is read in each shape of reply', async (deployment) => {
    await Promise.all([fillHash(deployment.redis, 'doc:1', 10), fillHash(deployment.redis, 'other', 10)]);
    const memoryDb = { index_name: 'idx', key_type: 'HASH', key_prefixes: ['doc:'] };
    for (const [rule, options] of [
      [search(indexOn(['a:', 'doc:'])), { protocol: 2 }],
      [search(indexOn(['doc:']), true), {}],
      [search(indexOn(['doc:']), true), { replyMapping: 'resp3' }],
      [search(memoryDb), {}],
    ] as const) {
      const check = async (redis: any) => {
        await rejects(split(redis, 'doc:1', 4), 'INDEXED', /search index "?idx/);
        assert.equal((await planSplit(redis, 'other', { shards: 4, rehearseMs: 0 })).action, 'move');
      };
      await behind(deployment, rule, check, options);
    }
  });

  test.standalone('refuses each way to spread a hash, and changes nothing', async (deployment) => {
    await Promise.all([fillHash(deployment.redis, 'doc:1', 10), fillHash(deployment.redis, 'old:0', 10)]);
    const before = await digest(deployment);
    await behind(deployment, search(indexOn(['doc:'])), async (redis) => {
      await rejects(new ShardedHash(redis, 'doc:2', { shards: 4 }).hset('f', 'v'), 'INDEXED');
      for (const call of [
        "shardHash({ match: 'doc:*', shards: 4 })",
        "shardHash({ key: 'doc:absent', shards: 4 })",
        "importShards({ key: 'doc:all', from: 'old', count: 1, shards: 4 })",
        "splitObjects({ prefix: 'doc', hot: ['f1'] })",
      ])
        assert.match(await refusalOf(redis, call), /search index/, call);
    });
    assert.deepEqual(await digest(deployment), before);
  });

  test.standalone(
    'counts where only the shards fall under it, and not where it is on JSON',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 10);
      for (const prefixes of [[], [''], ['h{']])
        await behind(deployment, search(indexOn(prefixes)), (redis) =>
          rejects(split(redis, 'h', 4), 'INDEXED'),
        );
      await behind(deployment, search(indexOn([''], 'JSON')), (redis) => split(redis, 'h', 4));
    },
  );

  test.standalone('leaves a sharded hash working, and lets it be merged', async (deployment) => {
    await new ShardedHash(deployment.redis, 'h', { shards: 4 }).hset('f', 'v');
    await behind(deployment, search(indexOn([''])), async (redis) => {
      const hash = new ShardedHash(redis, 'h', { shards: 4 });
      await hash.del();
      await hash.hset('f', 'again');
      await split(redis, 'h', 1);
      assert.deepEqual(await redis.hgetall('h'), { f: 'again' });
      assert.equal(await new ShardedSet(redis, 's', { shards: 4 }).sadd('m'), 1);
    });
  });

  test.standalone(
    'that may not be read is named, and is asked once for many creations',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 10);
      let asked = 0;
      const blocked: Rule = ([name]) =>
        name === 'FT._LIST' && ++asked > 0 && { error: 'NOPERM not for this user' };
      await behind(deployment, blocked, async (redis) => {
        for (let id = 0; id < 10; id++)
          await new ShardedHash(redis, `new:${id}`, { shards: 2 }).hset('f', 'v');
        assert.equal(asked, 1);
        const { notices } = await planSplit(redis, 'h', { shards: 4, rehearseMs: 0 });
        assert.match(notices.join(), /Search indexes could not be checked/);
      });
    },
  );
});

suite('an imitation of Active-Active', (test) => {
  const activeActive: Rule = ([name, section]) =>
    name === 'INFO' && section === 'CRDT' && answer('# CRDT Context\r\ncrdt_config_version:1\r\n');

  test.standalone('refuses every change of layout but a merge', async (deployment) => {
    const { redis: direct } = deployment;
    await Promise.all([direct.sadd('s:0', 'm'), direct.set('text', 'x'), direct.rpush('list', 'a', 'b')]);
    await new ShardedHash(direct, 'h', { shards: 4 }).hset('f', 'v');
    await behind(deployment, activeActive, async (redis) => {
      await rejects(split(redis, 's:0', 4), 'UNSUPPORTED_SERVER', /Active-Active/);
      await rejects(new ShardedSet(redis, 'new', { shards: 4 }).sadd('m'), 'UNSUPPORTED_SERVER');
      for (const call of [
        "importShards({ key: 's', count: 1, shards: 4 })",
        "splitObjects({ prefix: 'p', hot: ['a'] })",
        "chunkString({ key: 'text' })",
        "boundList({ key: 'list', max: 1, keep: 'head' })",
      ])
        assert.match(await refusalOf(redis, call), /Active-Active/, call);
      assert.equal((await split(redis, 'h', 1)).shards, 1);
    });
  });
});
