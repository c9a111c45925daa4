import assert from 'node:assert/strict';
import fc from 'fast-check';
import type { Redis } from 'ioredis';
import { abortMove, cleanupKey, KeyshardError } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { manifestOf, split } from './data';
import type { Deployment } from './deployment';
import { check } from './properties';
import { Stepper } from './stepper';

export interface Model {
  wrap(redis: Redis, key: string, options: object): any;
  /** Each is a method's name and its arguments. */
  calls: fc.Arbitrary<any[]>;
  /** Checks for the calls whose replies cannot simply be compared with Redis's. */
  special: Record<
    string,
    (wrapper: any, raw: (method: string, ...args: any[]) => Promise<any>, ...args: any[]) => Promise<void>
  >;
  /** The call that checks all contents. */
  everything: any[];
}

const operatorAction = fc.oneof(
  { weight: 4, arbitrary: fc.record({ start: fc.constant('split'), shards: fc.constantFrom(1, 2, 3, 5) }) },
  { weight: 1, arbitrary: fc.record({ start: fc.constantFrom('abort', 'abort', 'cleanup') }) },
);
const steps = fc.record({ steps: fc.integer({ min: 1, max: 25 }), who: fc.nat(5), pick: fc.nat(5) });

const EXPECTED_OF_OPERATORS = ['MOVE_IN_PROGRESS', 'MOVE_ABORTED', 'MOVE_REFUSED', 'KEY_NOT_FOUND'];

export async function sameOutcome(actual: Promise<unknown>, expected: Promise<unknown>) {
  const [got, due] = await Promise.allSettled([actual, expected]);
  if (due.status === 'fulfilled') return assert.deepEqual(got, due);
  assert.ok(got.status === 'rejected' && got.reason instanceof KeyshardError, `expected ${due.reason}`);
  assert.ok(got.reason.message.startsWith(due.reason.message), got.reason);
}

/**
 * Random calls from clients with layouts of any age must give the replies of a raw key, while rival
 * splits, aborts and cleanups advance one Redis command at a time in between.
 */
export async function checkAgainstRawKey(deployment: Deployment, model: Model, runs: number) {
  const { redis } = deployment;
  const clients = [deployment.connect(), deployment.connect(), deployment.connect()];
  const operatorClient = deployment.connect();
  const call = fc.record({ call: model.calls, client: fc.constantFrom(0, 0, 0, 1, 1, 2) });
  const action = fc.oneof(
    { weight: 8, arbitrary: call },
    { weight: 5, arbitrary: steps },
    { weight: 1, arbitrary: operatorAction },
  );
  const options = fc.record({ shards: fc.constantFrom(1, 1, 3), expiring: fc.boolean() });
  const phasesSeen = new Set<string>();
  let run = 0;

  const property = fc.asyncProperty(
    options,
    fc.array(call, { minLength: 8 }),
    fc.array(action, { minLength: 100, maxLength: 160 }),
    async (created, before, actions) => {
      const key = `model:${run++}`;
      const wrappers = clients.map((client) => model.wrap(client, key, { ...created }));
      const raw = (method: string, ...args: any[]) => (redis as any)[method](`raw:${key}`, ...args);
      const operators: Stepper<unknown>[] = [];
      const perform = (wrapper: any, [method, ...args]: any[]) =>
        model.special[method]?.(wrapper, raw, ...args) ??
        sameOutcome(wrapper[method](...args), raw(method, ...args));

      try {
        for (const next of [...before, { start: 'split', shards: 2 }, ...actions] as any[]) {
          const running = operators.filter((operator) => !operator.isDone);
          if (next.call) {
            phasesSeen.add((await manifestOf(redis, key)).phase);
            await perform(wrappers[next.client], next.call);
          } else if (next.start) {
            const work = {
              split: (client: Redis) => split(client, key, next.shards),
              abort: abortMove,
              cleanup: cleanupKey,
            }[next.start as string]!;
            operators.push(new Stepper<unknown>(operatorClient, (client) => work(client, key)));
          } else {
            // Without their lease, rival runners work at the same time.
            await redis.hdel(StoredKey.of(redis, key).names.progress, 'runner');
            await running[next.who % running.length]?.stepWhileBusy(next.steps, next.pick);
          }
        }
      } finally {
        for (const outcome of await Promise.allSettled(operators.map((operator) => operator.finish()))) {
          if (outcome.status === 'rejected')
            assert.ok(EXPECTED_OF_OPERATORS.includes(outcome.reason.code), outcome.reason);
        }
      }
      for (const wrapper of wrappers) await perform(wrapper, model.everything);
    },
  );
  await check(property, runs);
  assert.deepEqual([...phasesSeen].sort(), ['closing', 'copying', 'rest', 'reverting']);
}
