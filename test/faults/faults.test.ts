import assert from 'node:assert/strict';
import { suite } from '../support/suite';
import { FAULTS } from './faults';
import { describeScenario, Harness, KINDS, scenarioOf } from './harness';
import { type Call, checkLinearizable, checkPlausible, Violation } from './history';
import { FREEING_MUTATIONS, LIBRARY_MUTATIONS, LIFE_MUTATIONS, MUTATIONS } from './mutations';

const call = (
  verb: Call['verb'],
  value: number,
  start: number,
  end: number | null,
  reply?: number | null,
): Call => ({ field: 'f', verb, value, start, end, reply });

/** A broken rule shows only if a call meets it at the right moment, and a seed does not fix the timing. */
async function runUntilItFails(mutation: string, scenario: ReturnType<typeof scenarioOf>) {
  const harness = new Harness(mutation);
  try {
    for (let run = 0; run < 12; run++) await harness.run(scenario);
  } finally {
    await harness.stop();
  }
}

suite('the checker', (test) => {
  test('accepts either order of calls that overlap, and any fate of an unknown one', () => {
    for (const reply of [1, 2])
      checkLinearizable([call('write', 2, 0, 10, 0), call('read', 0, 5, 6, reply)], 1);
    for (const reply of [1, 2])
      checkLinearizable([call('add', 1, 0, null), call('read', 0, 5, 6, 1), call('read', 0, 7, 8, reply)], 1);
  });

  test('rejects a lost write, a stale read, a double increment and a revived field', () => {
    const histories = [
      [call('write', 2, 0, 1, 0), call('read', 0, 2, 3, 1)],
      [call('write', 2, 0, 10, 0), call('read', 0, 2, 3, 2), call('read', 0, 4, 5, 1)],
      [call('add', 1, 0, null), call('read', 0, 2, 3, 3)],
      [call('remove', 0, 0, 1, 1), call('insert', 5, 2, 3, 0)],
    ];
    for (const history of histories) assert.throws(() => checkLinearizable(history, 1), Violation);
    assert.throws(() => checkPlausible([call('write', 2, 0, 1, 0)], 1, null), Violation);
  });

  for (const mutation of Object.keys(MUTATIONS)) {
    test.extended(`catches it when ${mutation}`, async () => {
      const scenario = {
        ...scenarioOf(0),
        subject: 'hash',
        topology: 'cluster',
        hasTtl: false,
        job: 'abort',
        step: 'seal',
        passing: 0,
        from: 3,
        to: 4,
      } as const;
      await assert.rejects(runUntilItFails(mutation, scenario), Violation);
    });
  }

  for (const mutation of Object.keys(LIBRARY_MUTATIONS)) {
    test.extended(`catches it when ${mutation}`, async () => {
      const scenario = { ...scenarioOf(1), subject: 'hash', job: 'split', step: 'step', passing: 0 } as const;
      await assert.rejects(runUntilItFails(mutation, scenario), Violation);
    });
  }

  for (const [mutation, [, , where]] of Object.entries(FREEING_MUTATIONS)) {
    test.extended(`catches it when ${mutation}`, async () => {
      const scenario = {
        ...scenarioOf(2),
        subject: 'hash',
        topology: 'cluster',
        passing: 0,
        from: 1,
        to: 4,
        ...where,
      } as const;
      await assert.rejects(runUntilItFails(mutation, scenario), /No order explains/);
    });
  }

  for (const [mutation, [, , name]] of Object.entries(LIFE_MUTATIONS)) {
    test.extended(`catches it when ${mutation}`, async () => {
      const scenario = {
        ...scenarioOf(0),
        name,
        subject: 'hash',
        topology: 'cluster',
        job: 'cleanup',
        step: 'cleanup',
        passing: 0,
        from: 3,
        to: 4,
        hasTtl: false,
      } as const;
      await assert.rejects(runUntilItFails(mutation, scenario), /No order explains/);
    });
  }
});

suite('faults', (test) => {
  let harness: Harness | undefined;
  const count = Object.keys(FAULTS).length;
  // Each turn is one fault, with a seed for each kind of move. The tests take the third round through the faults.
  const firstTurn = count * 2;
  // `npm test` has only the first turn, whose fault is a killed runner.
  const usualSeeds = KINDS.map((_, at) => firstTurn * KINDS.length + at);
  const declare = (seed: number) =>
    (usualSeeds.includes(seed) ? test : test.extended)(describeScenario(scenarioOf(seed)), async () => {
      const { calls } = await (harness ??= new Harness()).run(scenarioOf(seed));
      assert.ok(calls > 400);
    });
  // Each fault on a copy that keeps its source, and on one of the other kinds. `npm run test:faults` tries every pair.
  const seeds = new Set(usualSeeds);
  for (let turn = firstTurn; turn < firstTurn + count; turn++)
    seeds.add(turn * KINDS.length).add(turn * KINDS.length + 1 + (turn % 2));
  seeds.forEach(declare);
  test.after(() => harness?.stop());
});
