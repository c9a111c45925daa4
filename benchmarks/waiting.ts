import { setTimeout as sleep } from 'node:timers/promises';
import { withSharding } from '../src';
import { median } from '../src/bench/load';
import { sum } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import type { Row } from './compare';

const SHARDS = 64;
const WAKES = 40;
const MOST_WAKE_MS = 100;
const IDLE_MS = 5000;

/** What the primaries have used so far. */
async function usageOf(deployment: Deployment): Promise<{ cpuMs: number; commands: number }> {
  const servers = await deployment.primaries();
  const total = async (field: string): Promise<number> =>
    sum(await Promise.all(servers.map(async (server) => Number(await server.info(field)))));
  const cpuMs = 1000 * ((await total('used_cpu_sys')) + (await total('used_cpu_user')));
  return { cpuMs, commands: await total('total_commands_processed') };
}

async function idleCost(deployment: Deployment): Promise<{ cpuMs: number; commands: number }> {
  const before = await usageOf(deployment);
  await sleep(IDLE_MS);
  const after = await usageOf(deployment);
  const perSecond = 1000 / IDLE_MS;
  return {
    cpuMs: (after.cpuMs - before.cpuMs) * perSecond,
    commands: (after.commands - before.commands) * perSecond,
  };
}

/** How soon a blocking pop on a sharded key wakes, and what it costs the servers until then. */
export async function* waitingPops(deployment: Deployment): AsyncGenerator<Row> {
  for (const together of [true, false]) {
    const key = `jobs:${together}`;
    const label = `${SHARDS} shards, ${together ? 'together' : 'spread'}`;
    const options = { keys: [key], shards: SHARDS, together };
    const producer = withSharding(deployment.connect(), options);
    const worker = withSharding(deployment.connect(), options);
    await producer.zadd(key, 0, 'first');
    await worker.zpopmin(key);

    const unused = await idleCost(deployment);
    let popping = worker.bzpopmin(key, 0);
    const { cpuMs, commands } = await idleCost(deployment);
    const cost = `${Math.round(commands - unused.commands)} commands and ${(cpuMs - unused.cpuMs).toFixed(1)} ms of CPU`;
    yield { work: `One waiter, each second: ${label}`, result: cost };

    const wakes: number[] = [];
    for (let wake = 0; wake < WAKES; wake++) {
      // The element comes at another moment between two looks each time.
      await sleep(100 + ((wake * 7) % 60));
      await producer.zadd(key, wake, 'job');
      const addedAt = performance.now();
      await popping;
      wakes.push(performance.now() - addedAt);
      if (wake < WAKES - 1) popping = worker.bzpopmin(key, 0);
    }
    const slowest = Math.max(...wakes);
    yield {
      work: `From ZADD to the pop's reply: ${label}`,
      result: `${Math.round(median(wakes))} ms, at most ${Math.round(slowest)} ms`,
      target: `${MOST_WAKE_MS} ms or less`,
      isMet: slowest <= MOST_WAKE_MS,
    };
  }
}
