/* eslint-disable @typescript-eslint/no-unsafe-assignment, @typescript-eslint/no-unsafe-call, @typescript-eslint/no-unsafe-member-access, @typescript-eslint/no-unsafe-return, @typescript-eslint/no-explicit-any -- the peers are installed only when this runs, so they have no types here */
import { execFileSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { HotCache } from '../src';
import type { Deployment } from '../test/support/deployment';
import { ROOT } from '../test/support/paths';
import { HOST } from '../test/support/server';

/** One application's instance of a read-through cache. */
export interface Instance {
  get: (id: string) => Promise<unknown>;
  invalidate: (id: string) => Promise<unknown>;
}

type Maker = (load: (id: string) => Promise<unknown>) => Instance;

const FOLDER = join(ROOT, 'benchmarks/peers');
const TTL_MS = 300_000;

/** Each has a memory tier over Redis, set up as its own README shows, except that async-cache-dedupe has one tier. */
export function cacheMakers(
  deployment: Deployment,
): Record<'keyshard' | 'bentocache' | 'cacheable' | 'async-cache-dedupe', Maker> {
  if (!existsSync(join(FOLDER, 'node_modules')))
    execFileSync('npm', ['ci', '--silent'], { cwd: FOLDER, stdio: 'inherit' });
  const peer: (name: string) => any = createRequire(join(FOLDER, 'package.json'));
  const connection = { host: HOST, port: deployment.site.ports[0] };
  return {
    keyshard(load) {
      const cache = new HotCache(deployment.connect(), 'keyshard', { load });
      return { get: (id) => cache.get(id), invalidate: (id) => cache.invalidate(id) };
    },
    bentocache(load) {
      const { BentoCache, bentostore } = peer('bentocache');
      const { redisBusDriver, redisDriver } = peer('bentocache/drivers/redis');
      const memory = peer('bentocache/drivers/memory').memoryDriver({ maxItems: 10_000 });
      const main = bentostore()
        .useL1Layer(memory)
        .useL2Layer(redisDriver({ connection }))
        .useBus(redisBusDriver({ connection }));
      const cache = new BentoCache({ default: 'main', stores: { main } });
      return {
        get: (key) => cache.getOrSet({ key, factory: () => load(key), ttl: TTL_MS }),
        invalidate: (key) => cache.delete({ key }),
      };
    },
    cacheable(load) {
      const secondary = new (peer('@keyv/redis').default)(deployment.url);
      const cache = new (peer('cacheable').Cacheable)({ secondary, ttl: TTL_MS });
      return { get: (id) => cache.getOrSet(id, () => load(id)), invalidate: (id) => cache.delete(id) };
    },
    'async-cache-dedupe'(load) {
      const cache = peer('async-cache-dedupe').createCache({
        ttl: TTL_MS / 1000,
        storage: { type: 'memory', options: { size: 10_000 } },
      });
      cache.define('product', load);
      return { get: (id) => cache.product(id), invalidate: (id) => cache.clear('product', id) };
    },
  };
}
