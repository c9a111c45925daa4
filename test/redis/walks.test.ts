import assert from 'node:assert/strict';
import { deleteKey, listKeys, scanKeys, ShardedHash } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { slotOf } from '../../src/redis/slots';
import { fillHash, halfSplit, manifestOf, rejects, split, SPREAD } from '../support/data';
import { type Deployment, startCluster, startStandalone } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { beginSlotMigration } from '../support/slots';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const SIZE = 6000;
const RECONNECTS_AT_ONCE = { retryStrategy: () => 5, maxRetriesPerRequest: null };

const restart = (deployment: Deployment) => deployment.servers[0]!.restart();
const moveSlot = (deployment: Deployment, slot: number) =>
  beginSlotMigration(deployment, slot).then((finish) => finish());

/** How many distinct fields an iteration gives, if `strike` comes a third of the way through. */
async function fieldsSeen(hash: ShardedHash, strike: () => Promise<unknown>) {
  const seen = new Set<string>();
  for await (const field of hash.keys())
    if (!seen.has(field) && seen.add(field).size === SIZE / 3) await strike();
  return seen.size;
}

async function storeObjects({ redis }: Deployment, count: number, id = (at: number) => String(at)) {
  await Promise.all(Array.from({ length: count }, (_, at) => redis.set(`p:${id(at)}`, '{"price":1}')));
}

/** Runs `work` until it has sent `count` of `command`, then strikes and lets it finish. */
async function struckAfter<T>(
  deployment: Deployment,
  [count, command]: [number, string],
  strike: () => Promise<unknown>,
  work: (client: any) => Promise<T>,
) {
  const client = deployment.connect(RECONNECTS_AT_ONCE);
  const send = client.sendCommand.bind(client);
  let sent = 0;
  client.sendCommand = (one: any) => (one.name.toUpperCase() === command && sent++, send(one));
  const stepper = new Stepper(client, work);
  await stepper.stepUntil(() => Promise.resolve(sent >= count));
  await strike();
  return stepper.finish();
}

suite('walks over elements', (test) => {
  test.on(startStandalone, 'miss none across a restart, whatever the layout', async (deployment) => {
    const redis = deployment.connect(RECONNECTS_AT_ONCE);
    for (const key of ['plain', 'sharded', 'moving', 'copying']) await fillHash(redis, key, SIZE);
    await split(redis, 'sharded', 2);
    await halfSplit(deployment, 'moving', 2);
    await halfSplit(deployment, 'copying', 2, SPREAD);
    for (const key of ['plain', 'sharded', 'moving', 'copying'])
      assert.equal(await fieldsSeen(new ShardedHash(redis, key), () => restart(deployment)), SIZE, key);

    let [cursor, seen] = ['0', new Set<string>()];
    for (let page = 0; page === 0 || cursor !== '0'; page++) {
      if (page === 4) await restart(deployment);
      // Each page is read by another client, as when a cursor goes through a web request.
      const [next, items] = await new ShardedHash(deployment.connect(), 'sharded').hscan(
        cursor,
        'COUNT',
        400,
      );
      [cursor, seen] = [next, new Set([...seen, ...items.filter((item) => item.startsWith('f'))])];
    }
    assert.equal(seen.size, SIZE);
  });

  test.on(startCluster, 'miss none across a slot migration', async (deployment) => {
    const { redis } = deployment;
    for (const key of ['plain', 'sharded']) await fillHash(redis, key, SIZE);
    await split(redis, 'sharded', 2);
    const { slot } = StoredKey.of(redis, 'sharded').names.shard((await manifestOf(redis, 'sharded')).home, 0);
    assert.equal(await fieldsSeen(new ShardedHash(redis, 'sharded'), () => moveSlot(deployment, slot)), SIZE);
    const all = await struckAfter(
      deployment,
      [6, 'HSCAN'],
      () => moveSlot(deployment, slotOf('plain' as any)),
      (client) => new ShardedHash(client, 'plain').hgetall(),
    );
    assert.equal(Object.keys(all).length, SIZE);
  });

  test.standalone('go on after a reconnect, and fail if they are cut short for ever', async (deployment) => {
    await fillHash(deployment.redis, 'h', SIZE);
    const cut = () => deployment.servers[0]!.admin.call('CLIENT', 'KILL', 'TYPE', 'normal');
    const drain = async (client: any) => {
      let count = 0;
      for await (const _ of new ShardedHash(client, 'h').keys()) if (_ && ++count % 500 === 0) await cut();
      return count;
    };
    assert.equal(await drain(deployment.connect(RECONNECTS_AT_ONCE)), SIZE);
    // Without INFO, a reconnect cannot be told from a restart.
    const username = await deployment.addUser('~* +@all -info');
    const blind = deployment.connect({
      ...RECONNECTS_AT_ONCE,
      username,
      password: 'secret',
      enableReadyCheck: false,
    });
    await rejects(drain(blind), 'UNAVAILABLE', /cut short/);
  });

  test.on(startStandalone, 'a paced delete and an import end complete, or fail', async (deployment) => {
    const strike = () => restart(deployment);
    await fillHash(deployment.redis, 'old:0', SIZE);
    const dir = migrationFolder("importShards({ key: 'new', from: 'old', count: 1, shards: 2 })");
    const up = (client: any) => migrator(client, dir).up();
    await rejects(struckAfter(deployment, [14, 'HSCAN'], strike, up), 'UNAVAILABLE', /Run this again/);
    await up(deployment.connect());
    assert.equal(await new ShardedHash(deployment.connect(), 'new').hlen(), SIZE);

    const left = await struckAfter(deployment, [9, 'HSCAN'], strike, async (client) => {
      const send = client.sendCommand;
      let atUnlink: Promise<number> | undefined;
      const spy = (one: any) => (one.name === 'unlink' && (atUnlink = client.hlen('old:0')), send(one));
      await deleteKey(Object.create(client, { sendCommand: { value: spy } }), 'old:0', { batches: true });
      return atUnlink;
    });
    assert.equal(left, 0);
  });
});

suite('walks over keys', (test) => {
  const dir = migrationFolder("splitObjects({ prefix: 'p', hot: ['price'] })");
  const splitOnes = async (deployment: Deployment) => (await deployment.keys('*:part.hot')).length;

  test.on(startStandalone, 'a migration misses none across a restart, up or down', async (deployment) => {
    await storeObjects(deployment, 1500);
    const strike = () => restart(deployment);
    await struckAfter(deployment, [2, 'SCAN'], strike, (client) => migrator(client, dir).up());
    assert.equal(await splitOnes(deployment), 1500);
    await struckAfter(deployment, [5, 'SCAN'], strike, (client) => migrator(client, dir).down());
    assert.equal(await splitOnes(deployment), 0);
  });

  test.on(startStandalone, 'a scan or a plan, which count, fail instead', async (deployment) => {
    await storeObjects(deployment, 1200);
    for (const work of [scanKeys, (client: any) => migrator(client, dir).plan()])
      await rejects(
        struckAfter<unknown>(deployment, [1, 'SCAN'], () => restart(deployment), work),
        'UNAVAILABLE',
        /restarted/,
      );
  });

  test.on(startCluster, 'keys that go to a node which has been walked are found', async (deployment) => {
    // The tag's slot is on the last node, and goes to the first.
    await storeObjects(deployment, 20, (at) => `{a}${at}`);
    await new ShardedHash(deployment.redis, '{d}h', { shards: 2 }).hset('f', 'v');
    const walking = <T>(tag: string, work: (client: any) => Promise<T>) => {
      const client = deployment.connect();
      const scanned = client.ping().then(() => {
        const node = (client as any)
          .nodes()
          .find(({ options }: any) => options.port === deployment.servers[1]!.port);
        const send = node.sendCommand.bind(node);
        node.sendCommand = (one: any) => {
          if (one.name !== 'SCAN') return send(one);
          node.sendCommand = send;
          return moveSlot(deployment, slotOf(tag as any)).then(() => send(one));
        };
      });
      return scanned.then(() => work(client));
    };
    await walking('a', (client) => migrator(client, dir).up());
    assert.equal(await splitOnes(deployment), 20);
    assert.deepEqual(
      (await walking('d', listKeys)).map(({ key }) => key),
      ['{d}h'],
    );
    await rejects(walking('e', scanKeys), 'UNAVAILABLE', /rebalanced/);
  });
});
