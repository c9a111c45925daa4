import type { Redis } from 'ioredis';
import { median, timeOf } from '../src/bench/load';
import { formatDuration } from '../src/quantities';
import { kill } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { HOST } from '../test/support/server';
import { hashCases } from './calls';
import { dropInCases, transactionCases } from './client';
import { type Pace, type Row, throughput, versus } from './compare';
import { type Case, type Connect, FLOOR_WITH_DELAY, MANY_IN_FLIGHT } from './floors';
import { nodeRedisCases } from './node-redis';
import { plainCases } from './plain';
import { answerOf, start } from './processes';
import type { RelayTask } from './relay-process';
import { setCases } from './sets';
import { ttlCases } from './ttl';

const DELAY_MS = 0.5;
const PINGS = 1000;
/** Fewer and shorter rounds than over loopback, since this one section has the cases of seven. */
const PACE: Pace = { rounds: 5, roundMs: 100 };
const WARM_UP_MS = 150;

const GROUPS: {
  through: string;
  setUp(deployment: Deployment, connect: Connect, url: string): Promise<Case[]>;
}[] = [
  { through: 'withSharding', setUp: dropInCases },
  { through: 'withSharding', setUp: transactionCases },
  { through: 'Wrapper', setUp: hashCases },
  { through: 'Wrapper', setUp: ttlCases },
  { through: 'Wrapper', setUp: setCases },
  { through: 'Wrapper', setUp: plainCases },
  { through: 'node-redis', setUp: (deployment, _, url) => nodeRedisCases(deployment, url) },
];

interface Relay {
  readonly connect: Connect;
  readonly url: string;
  stop(): Promise<void>;
}

async function startRelay(deployment: Deployment, delayMs: number): Promise<Relay> {
  const task: RelayTask = { serverPort: deployment.site.ports[0]!, delayMs };
  const child = start('relay-process', task);
  const port = await answerOf<number>(child);
  return {
    connect: (options) => deployment.connect({ ...options, port }),
    url: `redis://${HOST}:${port}`,
    stop: () => kill(child),
  };
}

/** The round trips of many PINGs, in milliseconds. It closes the client. */
async function pingTimes(client: Redis): Promise<number[]> {
  const times: number[] = [];
  for (let count = 0; count < PINGS; count++) times.push(await timeOf(() => client.ping()));
  client.disconnect();
  return times;
}

/** The time that a tenth of the PINGs stay under. Other work on the machine moves it less than it does the median. */
function undisturbed(times: number[]): number {
  return times.toSorted((a, b) => a - b)[Math.floor(times.length / 10)]!;
}

/** Passing through a relay takes time by itself. A trial measures how much, and the real relay waits that much less. */
async function startCalibratedRelay(deployment: Deployment): Promise<Relay> {
  const directMs = undisturbed(await pingTimes(deployment.connect()));
  const trial = await startRelay(deployment, DELAY_MS);
  const relayedMs = undisturbed(await pingTimes(trial.connect()));
  await trial.stop();
  const excessMs = relayedMs - directMs - DELAY_MS;
  return startRelay(deployment, Math.max(0, DELAY_MS - excessMs));
}

/** The cases that have a floor over loopback, measured again with a network's delay in each round trip. */
export async function* withDelay(deployment: Deployment): AsyncGenerator<Row> {
  const relay = await startCalibratedRelay(deployment);
  const directMs = median(await pingTimes(deployment.connect()));
  const relayedMs = median(await pingTimes(relay.connect()));
  yield {
    work: 'Round trip of a PING through the relay',
    result: `${formatDuration(relayedMs)} (${formatDuration(directMs)} without it)`,
  };

  for (const group of GROUPS) {
    const cases = await group.setUp(deployment, relay.connect, relay.url);
    for (const { work, inFlight, ours, raw } of cases) {
      // One at a time, a round makes too few calls for V8 to optimize their code, or to reach every shard.
      for (const call of [ours, raw]) await throughput(call, MANY_IN_FLIGHT, WARM_UP_MS);
      yield await versus(
        { work: `${group.through}: ${work}`, target: FLOOR_WITH_DELAY, inFlight, ours, theirs: raw },
        PACE,
      );
    }
    await deployment.reset();
  }
  await relay.stop();
}
