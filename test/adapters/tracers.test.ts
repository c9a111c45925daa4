import assert from 'node:assert/strict';
import { startProcess } from '../support/cli';
import { compiled } from '../support/paths';
import { suite } from '../support/suite';

/**
 * Each with the number of spans that it makes of a transaction of two commands.
 * With node-redis, dd-trace sees only the queue, and so each command that is sent.
 */
const PAIRS: [tracer: string, library: string, spansOfTransaction: number][] = [
  ['OpenTelemetry', 'ioredis', 4],
  ['dd-trace', 'ioredis', 4],
  ['Sentry', 'ioredis', 4],
  ['OpenTelemetry', 'node-redis', 2],
  ['Sentry', 'node-redis', 1],
];

suite('tracers', (test) => {
  for (const [tracer, library, spansOfTransaction] of PAIRS) {
    test.both(`${tracer} exports the spans that it does for raw ${library}`, async ({ site }) => {
      const args = [compiled('test/adapters/traced-process'), tracer, JSON.stringify(site), library];
      const { code, stdout, stderr } = await startProcess(process.execPath, args).result;
      assert.equal(code, 0, stderr);
      const { raw, plain, sharded, wrappers } = JSON.parse(stdout);
      assert.match(raw.hset.join(), /^hset cart field/i);
      assert.equal(raw.transaction.length, spansOfTransaction);
      assert.deepEqual(plain, raw);
      assert.deepEqual(sharded, raw);
      const lowerCase = (spans: string[]) => spans.map((span) => span.toLowerCase());
      assert.deepEqual(
        [lowerCase(wrappers.hset), lowerCase(wrappers.lpush)],
        [['hset wrapped'], ['lpush recent']],
      );
    });
  }
});
