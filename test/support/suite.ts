import { inspect } from 'node:util';
import { suite as uvuSuite, type Test as UvuTest } from 'uvu';
import { chosen } from './chosen';
import { type Deployment, startCluster, startStandalone } from './deployment';
import { newerBinary, type NewerServer } from './newer-servers';
import type { Binary } from './redis-binary';
import { tally } from './tally';

/** It only ends a hang, so it leaves the longest test room on a slow machine. */
const TIME_LIMIT_MS = Number(process.env.TIME_LIMIT_MS ?? 240_000);

type Body<Argument = void> = (argument: Argument) => unknown;

/** An option of a split or a wrapper. */
export interface Placement {
  together: boolean;
}

const started: Partial<Record<'standalone' | 'cluster', Promise<Deployment>>> = {};

/** uvu hides `cause`, takes a rejection with a non-Error for a pass, and has no time limit. */
async function guarded(name: string, body: Body) {
  const startedAt = performance.now();
  let timer: NodeJS.Timeout | undefined;
  const limit = new Promise(
    (_, reject) => (timer = setTimeout(reject, TIME_LIMIT_MS, new Error('The test ran out of time'))),
  );
  try {
    await Promise.race([body(), limit]);
    tally.passed++;
  } catch (error) {
    throw Object.assign(new Error(inspect(error, { depth: 4 })), { stack: '\n' });
  } finally {
    clearTimeout(timer);
    if (process.env.TIMES) console.log(`${Math.round(performance.now() - startedAt)} ms: ${name}`);
  }
}

interface Declarations {
  (name: string, body: Body): void;
  /** On the shared, emptied standalone server. */
  standalone(name: string, body: Body<Deployment>): void;
  /** On the shared, emptied cluster of three primaries. */
  cluster(name: string, body: Body<Deployment>): void;
  /** On the shared standalone server twice: for together shards, which move in place, and for spread ones, which are copied. */
  eachPlacement(name: string, body: (deployment: Deployment, placement: Placement) => unknown): void;
  /** On servers of its own. */
  on(start: () => Promise<Deployment>, name: string, body: Body<Deployment>): void;
  /** On servers of its own, of a newer version. It is skipped where there are none. */
  newer(
    server: NewerServer,
    name: string,
    body: Body<Deployment>,
    start?: (binary: Binary) => Promise<Deployment>,
  ): void;
}

export interface Test extends Declarations {
  /** For the tests of `npm run test:extended`. */
  extended: Declarations;
  /** On the standalone server, and as an extended test on the cluster. */
  both(name: string, body: Body<Deployment>): void;
  /** On Redis 8, and as an extended test on Valkey 9. */
  eachNewer(name: string, body: Body<Deployment>): void;
  /** Runs once the suite's tests have. */
  after(body: Body): void;
}

function noteSkipped(name: string, reason: string) {
  tally.skipped++;
  console.log(`Skipped, for want of ${reason}: ${name}`);
}

export function skip(name: string, reason: string) {
  if (chosen.takes(name, { isExtended: false })) noteSkipped(name, reason);
}

function declarationsFor(uvuTest: UvuTest, { isExtended }: { isExtended: boolean }): Declarations {
  const test = (name: string, body: Body) => {
    if (!chosen.takes(name, { isExtended })) return;
    tally.declared++;
    uvuTest(name, () => guarded(name, body));
  };
  const shared = (kind: 'standalone' | 'cluster') => (name: string, body: Body<Deployment>) =>
    test(`${name} (${kind})`, async () => {
      const deployment = await (started[kind] ??= kind === 'cluster' ? startCluster() : startStandalone());
      try {
        await body(deployment);
      } finally {
        await deployment.reset();
      }
    });
  const [standalone, cluster] = [shared('standalone'), shared('cluster')];
  const eachPlacement: Test['eachPlacement'] = (name, body) => {
    standalone(`${name}, together`, (deployment) => body(deployment, { together: true }));
    standalone(`${name}, spread`, (deployment) => body(deployment, { together: false }));
  };
  const on: Test['on'] = (start, name, body) =>
    test(name, async () => {
      const deployment = await start();
      try {
        await body(deployment);
      } finally {
        await deployment.stop();
      }
    });
  const newer: Test['newer'] = (server, name, body, start = (binary) => startStandalone([], binary)) => {
    const binary = newerBinary(server);
    if (binary) return on(() => start(binary), `${name} (${server})`, body);
    if (chosen.takes(name, { isExtended })) noteSkipped(name, `${server} (\`npm run newer-servers\`)`);
  };
  return Object.assign(test, { standalone, cluster, eachPlacement, on, newer });
}

export function suite(title: string, define: (test: Test) => void) {
  const uvuTest = uvuSuite(title);
  const usual = declarationsFor(uvuTest, { isExtended: false });
  const extended = declarationsFor(uvuTest, { isExtended: true });
  const both: Test['both'] = (name, body) => {
    usual.standalone(name, body);
    extended.cluster(name, body);
  };
  const eachNewer: Test['eachNewer'] = (name, body) => {
    usual.newer('Redis 8', name, body);
    extended.newer('Valkey 9', name, body);
  };
  const after: Test['after'] = (body) => uvuTest.after(async () => void (await body()));
  define(Object.assign(usual, { extended, both, eachNewer, after }));
  uvuTest.run();
}
