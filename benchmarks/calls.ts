import { fill, firstValueAt } from '../demo/online-users';
import { BoundedList, json, ShardedHash, SplitObject } from '../src';
import { halfSplit, split } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import { type Call, type Row, versus } from './compare';
import {
  type Case,
  type Connect,
  describeInFlight,
  FLOORS,
  MANY_IN_FLIGHT,
  overLoopback,
  scattered,
  SIZE,
  wrapperCases,
} from './floors';

const VALUE = firstValueAt(0);

/** A hash in 256 shards at the key "sharded", against the same data in one key. */
export async function hashCases({ redis }: Deployment, connect: Connect): Promise<Case[]> {
  for (const key of ['raw', 'sharded']) await fill(redis, key, SIZE);
  await split(redis, 'sharded', 256);
  const hash = new ShardedHash(connect(), 'sharded');
  const raw = connect();
  let added = 0;
  return [
    ...wrapperCases(
      connect,
      'hget',
      (index) => hash.hget(scattered(index)),
      (client, index) => client.hget('raw', scattered(index)),
    ),
    ...wrapperCases(
      connect,
      'hset',
      (index) => hash.hset(scattered(index), VALUE),
      (client, index) => client.hset('raw', scattered(index), VALUE),
    ),
    {
      work: `hset of new fields, ${describeInFlight(MANY_IN_FLIGHT)}`,
      floor: FLOORS.shardedThroughWrapperManyInFlight,
      inFlight: MANY_IN_FLIGHT,
      ours: () => hash.hset(`new:${added++}`, VALUE),
      raw: () => raw.hset('raw', `new:${added++}`, VALUE),
    },
  ];
}

async function* listPushes(deployment: Deployment): AsyncGenerator<Row> {
  const { redis } = deployment;
  const list = new BoundedList(deployment.connect(), 'ours', { max: 100 });
  for (const inFlight of [1, MANY_IN_FLIGHT]) {
    yield await versus({
      work: `BoundedList push, ${describeInFlight(inFlight)}, against MULTI, LPUSH, LTRIM`,
      target: 1.2,
      inFlight,
      ours: () => list.lpush(VALUE),
      theirs: () => redis.multi().lpush('theirs', VALUE).ltrim('theirs', 0, 99).exec(),
    });
  }
}

async function hotRead(deployment: Deployment): Promise<Row> {
  const { redis } = deployment;
  const product = { price: 19.9, stock: 5, description: 'x'.repeat(100_000) };
  const products = new SplitObject(deployment.connect(), 'product', {
    codec: json<typeof product>(),
    hot: ['price', 'stock'],
  });
  await products.set(1, product);
  await redis.set('whole', JSON.stringify(product));
  return versus({
    work: 'Hot read of a 100 kB object, 64 in flight, against GET and JSON.parse',
    target: 5,
    inFlight: MANY_IN_FLIGHT,
    ours: () => products.getHot(1),
    theirs: async (): Promise<unknown> => JSON.parse((await redis.get('whole'))!),
  });
}

function readsAndWrites(hash: ShardedHash): Call {
  return (index) => (index % 2 === 1 ? hash.hget(scattered(index)) : hash.hset(scattered(index), VALUE));
}

/** A hash whose move is paused, against the one that `hashCases` has left at rest. */
async function* duringMove(deployment: Deployment): AsyncGenerator<Row> {
  await fill(deployment.redis, 'moving', SIZE);
  const runner = await halfSplit(deployment, 'moving', 256);
  const moving = new ShardedHash(deployment.connect(), 'moving');
  const resting = new ShardedHash(deployment.connect(), 'sharded');
  for (const inFlight of [1, MANY_IN_FLIGHT]) {
    yield await versus({
      work: `hget and hset during a paused move, ${describeInFlight(inFlight)}, against at rest`,
      target: 0.2,
      inFlight,
      ours: readsAndWrites(moving),
      theirs: readsAndWrites(resting),
    });
  }
  await runner.finish();
}

export async function* calls(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await hashCases(deployment, (options) => deployment.connect(options)));
  yield* listPushes(deployment);
  yield await hotRead(deployment);
  yield* duringMove(deployment);
}
