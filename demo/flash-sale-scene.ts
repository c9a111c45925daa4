import { HotCache } from '../src';
import { table } from '../src/cli/output';
import { formatCount, sum } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import type { Server } from '../test/support/server';
import { heading } from './stage';

const SHOPS = 4;
const PRODUCT = { title: 'Console', price: 199 };

export async function scriptCallsByNode({ servers }: Deployment): Promise<number[]> {
  const callsOn = async (server: Server): Promise<number> => {
    const lines = await Promise.all([server.info('cmdstat_eval'), server.info('cmdstat_evalsha')]);
    return sum(lines.map((line) => Number(/calls=(\d+)/.exec(line ?? '')?.[1] ?? 0)));
  };
  return Promise.all(servers.map(callsOn));
}

/** Resolves to how many reads were served. */
async function rush(shops: HotCache<unknown>[], ms: number): Promise<number> {
  const endsAt = performance.now() + ms;
  const browse = async (shop: HotCache<unknown>): Promise<number> => {
    let reads = 0;
    for (; performance.now() < endsAt; reads++) {
      await shop.get('888');
      if (reads % 100 === 0) await new Promise(setImmediate);
    }
    return reads;
  };
  return sum(await Promise.all(shops.flatMap((shop) => [browse(shop), browse(shop)])));
}

export async function flashSaleScene(deployment: Deployment): Promise<boolean> {
  heading(`A flash sale: ${SHOPS} shops read one product from a cluster`);
  let loads = 0;
  const load = (): object => (loads++, PRODUCT);
  const rows = [
    ['one second of', 'reads', ...deployment.servers.map((_, node) => `node ${node + 1}`), 'database'],
  ];

  const act = async (
    name: string,
    options: object,
    before: (shops: HotCache<unknown>[]) => Promise<unknown>,
  ): Promise<number[]> => {
    const shops = Array.from(
      { length: SHOPS },
      () => new HotCache<unknown>(deployment.connect(), 'product', { load, ...options }),
    );
    const loadsBefore = loads;
    await before(shops);
    const isUp = deployment.servers[0]!.process.signalCode === null;
    if (isUp) await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
    const reads = await rush(shops, 1000);
    const calls = isUp ? await scriptCallsByNode(deployment) : deployment.servers.map(() => 0);
    rows.push([name, ...[reads, ...calls, loads - loadsBefore].map(formatCount)]);
    await Promise.all(shops.map((shop) => shop.close()));
    return calls;
  };

  await act('one key, no local tier', { localTtlMs: 0, maxReplicas: 0 }, (shops) => rush(shops, 100));
  const spread = await act('replicas, found by themselves', { localTtlMs: 0 }, (shops) => rush(shops, 2000));
  await act('the defaults', {}, (shops) => rush(shops, 100));
  const loadsWithRedis = loads;
  await act('the defaults, with Redis dead', {}, async (shops) => {
    await Promise.all(deployment.servers.map((server) => server.crash()));
    await rush(shops, 100);
  });
  console.log(['', ...table(rows)].join('\n'));
  return loadsWithRedis === 1 && Math.max(...spread) < 0.5 * sum(spread);
}
