import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Redis } from 'ioredis';
import { abortMove, cleanupKey, ShardedHash, ShardedSet, ShardedSortedSet, withSharding } from '../../src';
import { FEW_NAMES } from '../../src/commands/atomic';
import { freshGeneration } from '../../src/layout/manifest';
import { StoredKey } from '../../src/layout/stored-key';
import { collectionType } from '../../src/protocol/collection-types';
import { publish } from '../../src/protocol/transitions';
import { restore } from '../formats/dump';
import { fields, fillHash, halfSplit, heldSplit, manifestOf, rejects, split, SPREAD } from '../support/data';
import { Deployment, replicaInSync } from '../support/deployment';
import { release020 } from '../support/old-release';
import { ROOT } from '../support/paths';
import { HOST, Server } from '../support/server';
import { Stepper } from '../support/stepper';
import { skip, suite } from '../support/suite';

const KEY = 'moved';
/** A plain key that gets every write that KEY does. */
const TWIN = 'twin';
const SIZE = 12;
const DEADLINE = 4_000_000_000;
/** Those that the key starts with, and some that are added later. */
const NAMES = Object.keys(fields(SIZE + 6));

type Read = (redis: Redis, key: string) => Promise<unknown>;

interface Kind {
  add(redis: Redis, key: string, field: string, value: number): Promise<unknown>;
  remove(redis: Redis, key: string, field: string): Promise<unknown>;
  reads: Record<string, Read>;
  /** The length, one field and the TTL, through the typed wrapper or, for the twin, without. */
  summary(redis: Redis, key: string): Promise<unknown>;
}

async function sorted(reply: Promise<unknown>) {
  return ((await reply) as string[]).toSorted();
}

function scanning(command: 'hscan' | 'sscan' | 'zscan', width: number): Read {
  return async (redis, key) => {
    const found = new Set<string>();
    let cursor = '0';
    do {
      const [next, items] = await redis[command](key, cursor, 'COUNT', 100);
      for (let at = 0; at < items.length; at += width) found.add(items.slice(at, at + width).join('='));
      cursor = next;
    } while (cursor !== '0');
    return [...found].sort();
  };
}

const KEY_READS: Record<string, Read> = {
  exists: (redis, key) => redis.exists(key),
  type: (redis, key) => redis.type(key),
  expiretime: (redis, key) => redis.expiretime(key),
};

const HASH: Kind = {
  add: (redis, key, field, value) => redis.hset(key, field, value),
  remove: (redis, key, field) => redis.hdel(key, field),
  reads: {
    hget: (redis, key) => redis.hget(key, 'f1'),
    hmget: (redis, key) => redis.hmget(key, ...NAMES),
    hexists: (redis, key) => redis.hexists(key, 'f2'),
    hlen: (redis, key) => redis.hlen(key),
    hgetall: (redis, key) => redis.hgetall(key),
    hkeys: (redis, key) => sorted(redis.hkeys(key)),
    hscan: scanning('hscan', 2),
    hrandfield: (redis, key) => sorted(redis.hrandfield(key, 100)),
    multi: (redis, key) => redis.multi().hget(key, 'f1').hget(key, 'f2').expiretime(key).exec(),
  },
  summary(redis, key) {
    if (key === TWIN) return Promise.all([redis.hlen(key), redis.hget(key, 'f1'), redis.expiretime(key)]);
    const hash = new ShardedHash(redis, key);
    return Promise.all([hash.hlen(), hash.hget('f1'), hash.expiretime()]);
  },
};

const SET: Kind = {
  add: (redis, key, member) => redis.sadd(key, member),
  remove: (redis, key, member) => redis.srem(key, member),
  reads: {
    smismember: (redis, key) => redis.smismember(key, ...NAMES),
    scard: (redis, key) => redis.scard(key),
    smembers: (redis, key) => sorted(redis.smembers(key)),
    sscan: scanning('sscan', 1),
    sdiff: (redis, key) => redis.sdiff(TWIN, key),
    async srandmember(redis, key) {
      const drawn = await redis.srandmember(key, -8);
      return redis.smismember(TWIN, ...drawn);
    },
  },
  summary(redis, key) {
    if (key === TWIN) return Promise.all([redis.scard(key), redis.sismember(key, 'f1'), redis.ttl(key)]);
    const set = new ShardedSet(redis, key);
    return Promise.all([set.scard(), set.sismember('f1'), set.ttl()]);
  },
};

const SORTED_SET: Kind = {
  add: (redis, key, member, score) => redis.zadd(key, score, member),
  remove: (redis, key, member) => redis.zrem(key, member),
  reads: {
    zscore: (redis, key) => redis.zscore(key, 'f1'),
    zcard: (redis, key) => redis.zcard(key),
    zrange: (redis, key) => redis.zrange(key, 0, '-1', 'WITHSCORES'),
    zrevrangebyscore: (redis, key) => redis.zrevrangebyscore(key, '+inf', 3, 'LIMIT', 2, 3),
    zrank: (redis, key) => redis.zrank(key, 'f4'),
    zcount: (redis, key) => redis.zcount(key, 2, 20),
    zscan: scanning('zscan', 2),
  },
  summary(redis, key) {
    if (key === TWIN) return Promise.all([redis.zcard(key), redis.zrank(key, 'f1'), redis.expiretime(key)]);
    const sortedSet = new ShardedSortedSet(redis, key);
    return Promise.all([sortedSet.zcard(), sortedSet.zrank('f1'), sortedSet.expiretime()]);
  },
};

async function startWithReplica() {
  const primary = await Server.start();
  const replica = await Server.start([`replicaof ${HOST} ${primary.port}`]);
  await replicaInSync(replica);
  return new Deployment('standalone', [primary, replica]);
}

function connectToReplica(deployment: Deployment) {
  return deployment.connect({ port: deployment.servers[1]!.port });
}

/** A key and its twin, written on the primary and read on the replica. */
class Scene {
  readonly phasesRead = new Set<string>();
  private readonly writer: Redis;
  /** It keeps whatever layout it last saw, where each other reader starts with none. */
  private readonly oldReader: Redis;
  private writes = 0;

  constructor(
    private readonly deployment: Deployment,
    private readonly kind: Kind,
    shard: typeof withSharding = withSharding,
  ) {
    this.writer = shard(deployment.connect(), { keys: [KEY] });
    this.oldReader = connectToReplica(deployment);
  }

  async fill({ hasTtl }: { hasTtl: boolean }) {
    for (const key of [KEY, TWIN]) {
      for (let at = 0; at < SIZE; at++) await this.kind.add(this.writer, key, NAMES[at]!, at);
      if (hasTtl) await this.writer.expireat(key, DEADLINE);
    }
  }

  /** Successive calls add, change and remove fields all over the key. */
  async write(count = 1) {
    for (let done = 0; done < count; done++) {
      this.writes++;
      const field = NAMES[(7 * this.writes) % NAMES.length]!;
      for (const key of [KEY, TWIN]) {
        if (this.writes % 4 === 2) await this.kind.remove(this.writer, key, field);
        else await this.kind.add(this.writer, key, field, this.writes);
      }
    }
  }

  async compareReads() {
    const { deployment, kind } = this;
    await this.writer.wait(1, 0);
    const { phase } = await manifestOf(deployment.redis, KEY);
    const client = connectToReplica(deployment);
    const reader = withSharding(client, { keys: [KEY] });
    const compare = async (name: string, read: Read, through = reader) => {
      const [actual, expected] = await Promise.all([read(through, KEY), read(deployment.redis, TWIN)]);
      assert.deepEqual({ phase, [name]: actual }, { phase, [name]: expected });
    };
    await Promise.all([
      ...Object.entries({ ...kind.reads, ...KEY_READS }).map(([name, read]) => compare(name, read)),
      compare('wrapper', (redis, key) => kind.summary(redis, key), this.oldReader),
    ]);
    client.disconnect();
    this.phasesRead.add(phase);
  }

  /** Takes `work` one command at a time, and reads after each that changed the key. Now and then it writes too. */
  async stepThrough(work: (client: Redis) => Promise<unknown>) {
    const runner = new Stepper(this.deployment.connect(), work);
    let changes = 0;
    for (let before = await this.shape(); !runner.isDone;) {
      await runner.step();
      if ((await this.shape()) === before) continue;
      changes++;
      if (changes % 3 === 0) await this.write();
      await this.compareReads();
      before = await this.shape();
    }
    await runner.outcome;
  }

  /** Changes with the manifest, and with any shard's keys. */
  private async shape() {
    const { redis } = this.deployment;
    const names = await sorted(redis.keys(`${KEY}*:ks:*:*`));
    return JSON.stringify([
      await manifestOf(redis, KEY),
      await redis.call('DEBUG', 'DIGEST-VALUE', ...names),
    ]);
  }
}

suite('reads on a replica', (test) => {
  const kinds = [
    { name: 'hash with a TTL', kind: HASH, hasTtl: true },
    { name: 'set', kind: SET, hasTtl: false },
    { name: 'sorted set with a TTL', kind: SORTED_SET, hasTtl: true },
  ];

  const moves = [
    { move: 'move in place', together: true, phases: ['copying', 'rest', 'reverting'] },
    { move: 'copy', together: false, phases: ['closing', 'copying', 'rest', 'reverting'] },
  ];
  const cases = kinds.flatMap((kind) => moves.map((move) => ({ ...kind, ...move })));

  for (const { name, kind, hasTtl, move, together, phases } of cases) {
    test.on(
      startWithReplica,
      `a ${name} is read rightly at every step of every ${move}`,
      async (deployment) => {
        const scene = new Scene(deployment, kind);
        const abortedSplit = async (shards: number) => {
          // Its runner is never let go on, as if it had died.
          await halfSplit(deployment, KEY, shards, { together });
          await scene.write(5);
          await scene.stepThrough((client) => abortMove(client, KEY));
        };
        await scene.fill({ hasTtl });
        await scene.compareReads();
        await abortedSplit(2);
        await scene.stepThrough((client) => split(client, KEY, 2, { together }));
        await abortedSplit(3);
        await scene.stepThrough((client) => split(client, KEY, 3, { together }));
        await scene.stepThrough((client) => split(client, KEY, 1, { together }));
        assert.deepEqual([...scene.phasesRead].sort(), phases);
      },
    );
  }

  test.on(
    startWithReplica,
    'a revert is read before any shard has been frozen for it',
    async (deployment) => {
      const scene = new Scene(deployment, HASH);
      await scene.fill({ hasTtl: false });
      await split(deployment.redis, KEY, 4, SPREAD);
      await cleanupKey(deployment.redis, KEY);
      await heldSplit(deployment, KEY, 2, SPREAD);
      await scene.write();
      await scene.stepThrough((client) => abortMove(client, KEY));
      assert.ok(scene.phasesRead.has('reverting'));
    },
  );

  test.on(
    startWithReplica,
    'a rename whose caller died fails a read, and never hangs it',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, KEY, SIZE);
      await split(redis, KEY, FEW_NAMES + 1, SPREAD);
      // A key with so many spread shards is renamed in steps, and not by one script.
      const renamer = new Stepper(deployment.connect(), (client) =>
        new ShardedHash(client, KEY).rename('new'),
      );
      await renamer.stepUntil(async () => (await redis.exists('new')) === 1);
      await redis.wait(1, 0);
      const hash = new ShardedHash(connectToReplica(deployment), 'new');
      await rejects(hash.hget('f1'), 'UNAVAILABLE', /a replica cannot finish/);

      const reading = hash.hget('f1');
      await renamer.finish();
      assert.equal(await reading, 'v1');
    },
  );

  test.on(startWithReplica, 'a rename of shards that are together has no halfway', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, KEY, SIZE);
    await split(redis, KEY, 2);
    const renamer = new Stepper(deployment.connect(), (client) => new ShardedHash(client, KEY).rename('new'));
    await renamer.stepUntil(async () => (await redis.exists('new')) === 1);
    await redis.wait(1, 0);
    const replica = connectToReplica(deployment);
    const read = (key: string) => new ShardedHash(replica, key).hget('f1');
    assert.deepEqual([await read('new'), await read(KEY)], ['v1', null]);
    await renamer.finish();
  });

  test.on(
    startWithReplica,
    'a replica that is promoted as a move in place begins finishes that before a write',
    async (deployment) => {
      const { redis, servers } = deployment;
      const contents = await fillHash(redis, KEY, SIZE);
      await split(redis, KEY, 2);
      const key = StoredKey.of(redis, KEY);
      const runner = new Stepper(deployment.connect(), (client) => split(client, KEY, 3));
      await runner.stepUntil(async () => (await key.load()).unfinished);
      await redis.wait(1, 0);
      const promoted = connectToReplica(deployment);
      const hash = new ShardedHash(promoted, KEY);
      assert.deepEqual(await hash.hgetall(), contents);

      await servers[1]!.admin.call('REPLICAOF', 'NO', 'ONE');
      assert.equal(await hash.hset('new', 'v'), 1);
      assert.equal((await StoredKey.of(promoted, KEY).load()).unfinished, undefined);
      assert.deepEqual(await hash.hgetall(), { ...contents, new: 'v' });
    },
  );

  test.on(
    startWithReplica,
    'a key that a raw command deleted is gone, and a write is refused',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, KEY, SIZE);
      await split(redis, KEY, 2);
      await redis.wait(1, 0);
      const reader = withSharding(connectToReplica(deployment), { keys: [KEY] });
      await assert.rejects(reader.hset(KEY, 'f1', 'new'), /READONLY/);
      await assert.rejects(reader.expire(KEY, 100), /READONLY/);
      await redis.del(KEY);
      await redis.wait(1, 0);
      const hash = new ShardedHash(connectToReplica(deployment), KEY);
      assert.deepEqual(await Promise.all([hash.hlen(), hash.hget('f1'), hash.ttl()]), [0, null, -2]);
    },
  );

  test.on(
    startWithReplica,
    'a client that reconnects to a replica further behind misses no field',
    async (deployment) => {
      const { redis, servers } = deployment;
      const contents = await fillHash(redis, KEY, SIZE);
      const layout = await StoredKey.of(redis, KEY).load();
      await publish(layout, null, {
        type: collectionType('hash')!,
        target: freshGeneration(2),
        cache: false,
      });
      await redis.wait(1, 0);
      // The replica stays one, but hears no more from its primary.
      await servers[1]!.admin.config('SET', 'masteruser', 'nobody', 'masterauth', 'wrong');
      await redis.call('CLIENT', 'KILL', 'TYPE', 'replica');
      await split(redis, KEY, 2);
      const client = deployment.connect();
      const hash = new ShardedHash(client, KEY);
      assert.equal(await hash.hget('f1'), 'v1');

      client.options.port = servers[1]!.port;
      client.disconnect(true);
      await new Promise((resolve) => client.once('ready', resolve));
      const values = await Promise.all(Object.keys(contents).map((field) => hash.hget(field)));
      assert.deepEqual(values, Object.values(contents));
    },
  );

  test.on(
    startWithReplica,
    'a transaction with a command that the user is denied is aborted',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, KEY, SIZE);
      await split(redis, KEY, 2);
      await redis.wait(1, 0);
      const replica = connectToReplica(deployment);
      await replica.call('ACL', 'SETUSER', 'default', '-hstrlen');
      const reader = withSharding(replica, { keys: [KEY] });
      await assert.rejects(reader.multi().hstrlen(KEY, 'f1').get('other').exec(), /EXECABORT/);
    },
  );

  test.on(startWithReplica, 'an emptied key is absent to a read of another type', async (deployment) => {
    const { redis } = deployment;
    const reads: Read[] = [
      (client, key) => client.get(key),
      (client, key) => client.getrange(key, 0, -1),
      (client, key) => client.lrange(key, 0, -1),
      (client, key) => client.xread('STREAMS', key, '0'),
      (client, key) => client.dump(key),
      (client, key) => client.sismember(key, 'f1'),
      (client, key) => client.smembers(key),
      (client, key) => client.sunion(key, TWIN),
      (client, key) => client.zrange(key, 0, '-1'),
      (client, key) => client.zscan(key, 0),
      (client, key) => new ShardedSet(client, key).scard(),
      (client, key) => new ShardedSet(client, key).ttl(),
    ];
    const hash = new ShardedHash(redis, KEY, { shards: 4 });
    const reader = withSharding(connectToReplica(deployment), { keys: [KEY] });
    await hash.hset('f1', 'v1');
    await hash.hdel('f1');
    await redis.wait(1, 0);
    for (const read of reads)
      assert.deepEqual(await read(reader, KEY), await read(redis, TWIN), String(read));
    await assert.rejects(reader.sadd(KEY, 'f1'), /READONLY/);
    await assert.rejects(reader.lpush(KEY, 'f1'), /READONLY/);

    await hash.hset('f1', 'v1');
    await redis.wait(1, 0);
    await assert.rejects(reader.get(KEY), /WRONGTYPE/);
    await assert.rejects(reader.smembers(KEY), /WRONGTYPE/);
  });

  test.on(startWithReplica, 'a cache whose manifest was evicted is read by its fence', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, KEY, SIZE);
    await split(redis, KEY, 2, { cache: true });
    await redis.del(StoredKey.of(redis, KEY).names.manifest);
    await redis.wait(1, 0);
    const reader = withSharding(connectToReplica(deployment), { keys: [KEY] });
    assert.deepEqual(await reader.hgetall(KEY), contents);
    assert.deepEqual([await reader.hget(KEY, 'f1'), await reader.type(KEY)], ['v1', 'hash']);
    await assert.rejects(reader.hset(KEY, 'f1', 'new'), /READONLY/);
  });

  test.on(startWithReplica, 'a key of 0.1.0 has its TTL before it is upgraded', async (deployment) => {
    const { collections, keys } = JSON.parse(readFileSync(join(ROOT, 'test/formats/0.1.0.json'), 'utf8'));
    await restore(deployment.redis, keys);
    await deployment.redis.wait(1, 0);
    const reader = withSharding(connectToReplica(deployment), { keys: ['*'] });
    for (const { key, expiresAt } of collections) {
      const deadline = await reader.pexpiretime(key);
      if (expiresAt === null) {
        assert.equal(deadline, -1, key);
        continue;
      }
      assert.ok(Math.abs(deadline - expiresAt) < 5000, `${key} expires at ${deadline}`);
      assert.equal(await reader.expiretime(key), Math.round(deadline / 1000), key);
      assert.ok(Math.abs(Date.now() + (await reader.pttl(key)) - deadline) < 5000, key);
      assert.ok(Math.abs(Date.now() + 1000 * (await reader.ttl(key)) - deadline) < 5000, key);
      assert.deepEqual(await reader.multi().pexpiretime(key).exec(), [[null, deadline]], key);
    }
  });

  const old = release020();
  if (!old) return skip('a key that 0.2.0 is moving', 'the commit of that release');
  test.on(startWithReplica, 'a key that 0.2.0 is moving is read rightly', async (deployment) => {
    const scene = new Scene(deployment, HASH, old.withSharding);
    const oldSplit = (client: Redis, shards: number) =>
      old.splitKey(client, KEY, { shards, allowDirectCalls: true, rehearseMs: 0 });
    await scene.fill({ hasTtl: true });
    await scene.stepThrough((client) => oldSplit(client, 2));
    const runner = new Stepper(deployment.connect(), (client) => oldSplit(client, 3));
    await runner.stepUntil(async () => (await manifestOf(deployment.redis, KEY)).phase === 'copying');
    await scene.write(5);
    await scene.stepThrough((client) => old.abortMove(client, KEY));
    assert.deepEqual([...scene.phasesRead].sort(), ['closing', 'copying', 'rest', 'reverting']);
  });
});
