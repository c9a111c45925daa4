// npm run test:faults [-- --runs 200 --from 0]
import { inspect, parseArgs } from 'node:util';
import { formatCount } from '../../src/quantities';
import { describeScenario, Harness, scenarioOf } from './harness';

async function main() {
  const { values } = parseArgs({
    options: { runs: { type: 'string', default: '200' }, from: { type: 'string', default: '0' } },
  });
  const harness = new Harness();
  const total = { passed: 0, failed: 0, calls: 0, unknown: 0, audits: 0 };
  for (let seed = Number(values.from); seed < Number(values.from) + Number(values.runs); seed++) {
    const [scenario, startedAt] = [scenarioOf(seed), performance.now()];
    try {
      const { calls, unknown, audits } = await harness.run(scenario);
      Object.assign(total, {
        passed: total.passed + 1,
        calls: total.calls + calls,
        unknown: total.unknown + unknown,
        audits: total.audits + audits,
      });
      console.log(
        `ok   ${describeScenario(scenario)} (${calls} calls, ${((performance.now() - startedAt) / 1000).toFixed(1)} s)`,
      );
    } catch (error) {
      total.failed++;
      console.log(`FAIL ${describeScenario(scenario)}\n${inspect(error)}`);
    }
  }
  await harness.stop();
  console.log(
    `${formatCount(total.calls)} calls checked, ${formatCount(total.unknown)} of them with an unknown outcome`,
  );
  console.log(`${formatCount(total.audits)} sums read by transactions`);
  console.log(`${total.passed} passed, ${total.failed} failed`);
  process.exit(total.passed > 0 && total.failed === 0 ? 0 : 1);
}

void main();
