import assert from 'node:assert/strict';
import fc from 'fast-check';
import { Scheduler } from '../../src/execute/scheduler/scheduler';
import { ALONE, ON_A_PLAIN_KEY, type TurnControl } from '../../src/execute/scheduler/task';
import { check } from '../support/properties';
import { suite } from '../support/suite';

const call = fc.record({
  keys: fc.uniqueArray(fc.constantFrom('a', 'b', 'c', 'd'), { minLength: 1, maxLength: 3 }),
  writes: fc.boolean(),
  refusals: fc.nat(2),
});

suite('the scheduler', (test) => {
  test('calls that conflict end in the order they were made, however their attempts are answered', () => {
    const property = fc.property(
      fc.array(call, { maxLength: 12 }),
      fc.infiniteStream(fc.nat()),
      (calls, choices) => {
        const scheduler = new Scheduler();
        const underWay: (() => void)[] = [];
        const ended: number[] = [];
        const answerOne = () => underWay.splice(choices.next().value % underWay.length, 1)[0]!();
        calls.forEach(({ keys, writes, refusals }, number) => {
          let refusalsLeft = refusals;
          const answer = (turn: TurnControl) => {
            if (refusalsLeft-- > 0) return turn.repeat();
            ended.push(number);
            turn.end();
          };
          const start = (turn: TurnControl) => void underWay.push(() => answer(turn));
          scheduler.run({ writes, plan: () => ALONE, start }, keys as any);
          if (choices.next().value % 3 === 0) answerOne();
        });
        while (underWay.length > 0) answerOne();

        assert.equal(ended.length, calls.length);
        calls.forEach((earlier, first) =>
          calls.forEach((later, second) => {
            const conflict =
              (earlier.writes || later.writes) && earlier.keys.some((key) => later.keys.includes(key));
            if (conflict && first < second) assert.ok(ended.indexOf(first) < ended.indexOf(second));
          }),
        );
        assert.ok(!['a', 'b', 'c', 'd'].some((key) => scheduler.isBusy(key as any)));
      },
    );
    return check(property, 2000);
  });

  test('calls of one group overlap, and are repeated in their order', () => {
    const scheduler = new Scheduler();
    const started: [number, TurnControl][] = [];
    for (const number of [0, 1, 2]) {
      const start = (turn: TurnControl) => void started.push([number, turn]);
      scheduler.run({ writes: true, plan: () => ON_A_PLAIN_KEY, start }, ['k' as any]);
    }
    for (const [, turn] of started.splice(0).reverse()) {
      assert.deepEqual(started, []);
      turn.repeat();
    }
    assert.deepEqual(
      started.map(([number]) => number),
      [0, 1, 2],
    );
  });

  test('calls on the same several keys overlap, after they have waited too', () => {
    const scheduler = new Scheduler();
    const keys = ['a', 'b'] as any;
    const started: TurnControl[] = [];
    const start = (turn: TurnControl) => void started.push(turn);
    scheduler.run({ writes: true, plan: () => ALONE, start }, keys);
    scheduler.asOneBatch(() => {
      for (let call = 0; call < 5; call++)
        scheduler.run({ writes: true, plan: () => ON_A_PLAIN_KEY, start }, keys);
    });
    started.pop()!.end();
    assert.equal(started.length, 5);
  });

  for (const direction of ['first to last', 'last to first']) {
    test(`a call on many keys is looked at a few times, as they come free from ${direction}`, () => {
      const scheduler = new Scheduler();
      const keys = Array.from({ length: 20_000 }, (_, id) => `k${id}` as any);
      const earlier: TurnControl[] = [];
      for (const key of keys) {
        scheduler.run({ writes: true, plan: () => ALONE, start: (turn) => void earlier.push(turn) }, [key]);
      }
      let looks = 0;
      let starts = 0;
      scheduler.run({ writes: true, plan: () => (looks++, ALONE), start: () => void starts++ }, keys);
      for (const turn of direction === 'first to last' ? earlier : earlier.reverse()) turn.end();
      // About 11 are expected, and the chance of over 60 is below one in a billion.
      assert.deepEqual([starts, looks <= 60], [1, true]);
    });
  }
});
