// Records what this version stores, as test/formats/<version>.json. Run it once for each release.
// Given a name, such as format-3, it records only the collections that format 2 cannot hold, under that name.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { abortMove, BoundedList, ChunkedString, cleanupKey, ShardedCounter, SplitObject } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { halfSplit, heldSplit, manifestOf, split } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { newerBinary } from '../support/newer-servers';
import { ROOT } from '../support/paths';
import { Stepper } from '../support/stepper';
import {
  FAR_MS,
  FIELD_DEADLINE,
  MIGRATIONS,
  numbered,
  PARTS,
  PRODUCT,
  storeOver,
  TEXT,
  TIMED_FIELDS,
  TYPES,
} from './contents';
import { dump } from './dump';

type Stage = (deployment: Deployment, key: string, write: () => Promise<unknown>) => Promise<unknown>;

/** A move takes a few elements at a time, so that it can be held halfway. */
const RATE = 40;
const FREEING_RATE = 10;
const NOTHING_PACKED = ['hash-max-listpack-entries 0', 'zset-max-listpack-entries 0'];

async function hasFreed({ redis }: Deployment, key: string) {
  const [{ source }, { names }] = [await manifestOf(redis, key), StoredKey.of(redis, key)];
  return redis.hexists(names.shardKeys(source, 0).gate, 'freed');
}

interface Kind {
  /** It is part of each key's name. */
  label: string;
  together: boolean;
  oldCopy?: 'free';
}

const KEEPING: Kind = { label: '', together: false };
const TOGETHER: Kind = { label: ':together', together: true };
const FREEING: Kind = { label: ':freeing', together: false, oldCopy: 'free' };

function stagesFor({ together, oldCopy }: Kind): Record<string, Stage> {
  const halfway =
    (shards: number): Stage =>
    (deployment, key, write) =>
      halfSplit(deployment, key, shards, { together, oldCopy, rate: oldCopy ? FREEING_RATE : RATE })
        .then((runner) => oldCopy && runner.stepUntil(() => hasFreed(deployment, key)))
        .then(write);
  const reverting: Stage = async (deployment, key, write) => {
    await halfway(3)(deployment, key, write);
    const abort = new Stepper(deployment.connect(), (client) => abortMove(client, key));
    await abort.stepUntil(async () => (await manifestOf(deployment.redis, key)).phase === 'reverting');
    const { target } = await manifestOf(deployment.redis, key);
    if (!together)
      await abort.stepUntil(async () => (await deployment.keys(`*:${target.id}:*:count`)).length);
  };
  const fromShards =
    (stage: Stage): Stage =>
    (deployment, key, write) =>
      split(deployment.redis, key, 2, { together }).then(() => stage(deployment, key, write));
  const ofCopy: Record<string, Stage> = {
    cleaned: ({ redis }, key, write) =>
      split(redis, key, 3, { together }).then(() => cleanupKey(redis, key).then(write)),
    closing: (deployment, key, write) =>
      heldSplit(deployment, key, 3, { together, phase: 'closing' }).then(write),
  };
  const halfDone = {
    copying: halfway(3),
    resharding: fromShards(halfway(3)),
    merging: fromShards(halfway(1)),
    reverting,
    'reverting-to-shards': fromShards(reverting),
  };
  if (oldCopy) return halfDone;
  return {
    created: (_, __, write) => write(),
    split: ({ redis }, key, write) => split(redis, key, 3, { together }).then(write),
    merged: fromShards(({ redis }, key, write) => write().then(() => split(redis, key, 1, { together }))),
    cache: ({ redis }, key, write) => split(redis, key, 3, { together, cache: true }).then(write),
    published: (deployment, key, write) => heldSplit(deployment, key, 3, { together }).then(write),
    ...halfDone,
    ...(together ? {} : ofCopy),
  };
}

async function storeCollections(deployment: Deployment, kind: Kind) {
  const { label, together } = kind;
  const collections = [];
  for (const [type, wrap] of Object.entries(TYPES)) {
    for (const [stage, reach] of Object.entries(stagesFor(kind))) {
      for (const expiring of [false, true]) {
        const key = `${type}:${stage}${label}${expiring ? ':{ttl}' : ''}`;
        const collection = wrap(deployment.redis, key, stage === 'created' ? { shards: 3, together } : {});
        await collection.add(numbered(12));
        if (expiring) await collection.pexpire(FAR_MS);
        const expiresAt = expiring ? Date.now() + FAR_MS : null;
        await reach(deployment, key, () => collection.remove('用0').then(() => collection.add(['late'])));
        collections.push({ key, type, expiresAt, phase: (await manifestOf(deployment.redis, key)).phase });
      }
    }
  }
  return collections;
}

/** Hashes with a field that has a TTL of its own, which takes a newer server. */
async function storeTimedHashes(deployment: Deployment) {
  const atRest: Stage = ({ redis }, key, write) => split(redis, key, 3, { together: false }).then(write);
  const { split: together, copying: draining, merging, reverting } = stagesFor(TOGETHER);
  const stages = {
    together,
    draining,
    merging,
    reverting,
    spread: atRest,
    freeing: stagesFor(FREEING).copying,
  };
  const collections = [];
  for (const [stage, reach] of Object.entries(stages)) {
    const key = `hash:${stage}:timed`;
    const hash = TYPES.hash!(deployment.redis, key);
    await hash.add(numbered(12));
    await hash.hpexpireat(FIELD_DEADLINE, 'FIELDS', 1, TIMED_FIELDS[0]);
    await reach!(deployment, key, () => hash.remove('用0').then(() => hash.add(['late'])));
    collections.push({
      key,
      type: 'hash',
      expiresAt: null,
      phase: (await manifestOf(deployment.redis, key)).phase,
    });
  }
  return collections;
}

/** As JSON's members, with a line for each key. */
async function asMembers(deployment: Deployment, collections: unknown[], options?: object) {
  // A runner's lease names the machine that it ran on.
  for (const key of await deployment.keys('*:progress')) await deployment.redis.hdel(key, 'runner');
  const lines = (rows: unknown[]) => rows.map((row) => JSON.stringify(row)).join(',\n');
  return `"collections":[\n${lines(collections)}\n],"keys":[\n${lines(await dump(deployment, options))}\n]`;
}

async function storeTheRest({ redis }: Deployment) {
  await new BoundedList(redis, 'recent', { max: 2 }).lpush('a', 'b', 'c');
  await new SplitObject<any, string, any>(redis, 'product', PARTS).set(1, PRODUCT, { ttlMs: FAR_MS });
  await new ChunkedString(redis, 'text', { ttlMs: FAR_MS }).set(TEXT);
  await new ShardedCounter(redis, 'stock', { buckets: 4 }).add(10);

  await Promise.all([
    redis.hset('carts', 'a', '1', 'b', '2'),
    redis.lpush('feed', 'a', 'b', 'c', 'd'),
    redis.set('old:json', '{"stock":1,"title":"json"}'),
    redis.hset('old:hash', 'stock', 2, 'title', 'hash'),
    redis.set('was-plain', TEXT),
    redis.hset('sessions:0', 'a', '1'),
    redis.hset('sessions:1', 'b', '2'),
  ]);
  await migrator(redis, migrationFolder(...MIGRATIONS)).up();
}

async function main(name: string | undefined) {
  const deployment = await startStandalone(NOTHING_PACKED);
  const collections = await storeCollections(deployment, TOGETHER);
  collections.push(...(await storeCollections(deployment, FREEING)));
  const files = {};
  if (name === undefined) {
    collections.push(...(await storeCollections(deployment, KEEPING)));
    await storeTheRest(deployment);
    await new ChunkedString(deployment.redis, 'outside', { store: storeOver(files) }).set('外');
  }
  const { version } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
  const members = await asMembers(deployment, collections);
  const newer = await startStandalone(NOTHING_PACKED, newerBinary('Redis 8'));
  const timed = await asMembers(newer, await storeTimedHashes(newer), { hasFieldTtls: true });
  writeFileSync(
    join(ROOT, `test/formats/${name ?? version}.json`),
    `{"files":${JSON.stringify(files)},${members},"timed":{${timed}}}\n`,
    { flag: 'wx' },
  );
  process.exit();
}

void main(process.argv[2]);
