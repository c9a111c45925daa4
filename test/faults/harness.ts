import assert from 'node:assert/strict';
import { cleanupKey, keyStatus } from '../../src';
import { kill } from '../support/children';
import { expiringPieces, leftovers } from '../support/collecting';
import { split } from '../support/data';
import { type Deployment, startCluster, startSentinel, startStandalone } from '../support/deployment';
import { seeded } from '../support/random';
import { until } from '../support/wait';
import { closeAccounts } from './bank';
import { FAULTS, type Topology } from './faults';
import {
  type Call,
  checkLinearizable,
  checkPlausible,
  type KeyEvent,
  now,
  type State,
  Violation,
  withEvents,
} from './history';
import { RunnerPool, WriterProcess } from './processes';
import type { RunnerTask, Step } from './runner-process';
import { Scene } from './scene';
import { type Subject, type SubjectName, SUBJECTS } from './subjects';

const OLD_FIELDS = 1500;
/** Writers use f0 up to here. Every other one of those is there at the start. */
const WRITTEN_FIELDS = 300;

const STARTERS: Record<Topology, () => Promise<Deployment>> = {
  standalone: startStandalone,
  cluster: startCluster,
  logged: () => startStandalone(['appendonly yes', 'appendfsync always']),
  'replicated cluster': () => startCluster({ replicas: true }),
  sentinel: startSentinel,
};

const STEPS_OF_COPY: [RunnerTask['job'], Step][] = [
  ...(['publish', 'freeze', 'copy', 'verify', 'sums', 'commit', 'close', 'rest'] as const).map(
    (step): [RunnerTask['job'], Step] => ['split', step],
  ),
  ...(['seal', 'carry back', 'sums', 'commit', 'close'] as const).map((step): [RunnerTask['job'], Step] => [
    'abort',
    step,
  ]),
  ['cleanup', 'cleanup'],
];

const STEPS_IN_PLACE: [RunnerTask['job'], Step][] = [
  ['split', 'publish'],
  ['split', 'open'],
  ['split', 'step'],
  ['split', 'end'],
  ['abort', 'turn'],
  ['abort', 'step'],
  ['abort', 'end'],
];

const STEPS_OF_FREEING: [RunnerTask['job'], Step][] = [
  ...(['publish', 'freeze', 'copy', 'free', 'sums', 'commit', 'close', 'rest'] as const).map(
    (step): [RunnerTask['job'], Step] => ['split', step],
  ),
  ...(['stop freeing', 'seal', 'carry back', 'free', 'commit', 'close'] as const).map(
    (step): [RunnerTask['job'], Step] => ['abort', step],
  ),
];

const STEPS = { keeping: STEPS_OF_COPY, 'in place': STEPS_IN_PLACE, freeing: STEPS_OF_FREEING };
/** A step before which some of the move is done. */
const HALFWAY = { keeping: 'copy', 'in place': 'step', freeing: 'free' } as const;
export const KINDS = Object.keys(STEPS) as (keyof typeof STEPS)[];

/** Seeds take the kinds of move in turn. Those of each kind go through every pair of a fault and a step, since the two counts share no factor. */
export function scenarioOf(seed: number) {
  const random = seeded(seed);
  const names = Object.keys(FAULTS);
  const [kind, turn] = [KINDS[seed % KINDS.length]!, Math.floor(seed / KINDS.length)];
  const name = names[turn % names.length]!;
  const [job, step] = STEPS[kind][turn % STEPS[kind].length]!;
  const fault = FAULTS[name]!;
  // Only a sharded destination is closed.
  const mustEndSharded = step === 'close' || step === 'rest';
  const layouts = (
    [
      [1, 4],
      [1, 4],
      [3, 4],
      [3, 1],
    ] as const
  ).filter(([from, to]) => !(mustEndSharded && (job === 'abort' ? from : to) === 1));
  const [from, to] = random.pick(layouts);
  const isRepeated =
    ['close', 'copy', 'verify', 'carry back', 'open'].includes(step) ||
    (['step', 'free'].includes(step) && job === 'split');
  const subject = random.pick(Object.keys(SUBJECTS) as SubjectName[]);
  return {
    seed,
    name,
    job,
    step,
    from: from as number,
    to: to as number,
    kind,
    passing: isRepeated ? random.below(3) : 0,
    subject,
    topology: random.pick(fault.on),
    hasTtl: random.below(3) === 0,
  };
}

export type Scenario = ReturnType<typeof scenarioOf>;

export function describeScenario({ seed, name, job, step, from, to, kind, subject, topology }: Scenario) {
  return `seed ${seed}: ${name}, at ${job}/${step}, ${subject} ${from} to ${to}, ${kind}, ${topology}`;
}

function initialContents(subject: Subject) {
  const indexes = Array.from({ length: OLD_FIELDS }, (_, index) => index).filter(
    (index) => index >= WRITTEN_FIELDS || index % 2 === 0,
  );
  return new Map(indexes.map((index) => [`f${index}`, subject.stored(index)]));
}

function checkHistory(
  calls: Call[],
  initial: Map<string, number>,
  final: Map<string, State> | undefined,
  events: KeyEvent[],
  isFailover = false,
) {
  const byField = new Map<string, Call[]>(
    [...initial.keys(), ...(final?.keys() ?? [])].map((field) => [field, []]),
  );
  for (const call of calls)
    byField
      .set(call.field, byField.get(call.field) ?? [])
      .get(call.field)!
      .push(call);
  for (const [field, history] of byField) {
    const [first, last] = [initial.get(field) ?? null, final?.get(field) ?? null];
    const lastRead: Call[] = final
      ? [{ field, verb: 'read', value: 0, start: now(), end: now(), reply: last }]
      : [];
    if (!isFailover) checkLinearizable(withEvents(field, [...history, ...lastRead], events), first);
    else if (final) checkPlausible(history, first, last);
  }
}

function checkSums(sums: number[]) {
  const wrong = sums.find((sum) => sum !== 0);
  if (wrong !== undefined)
    throw new Violation(`The bank's sum was ${wrong}, which shows part of a transaction`);
}

/** Servers, writers and runners, kept from one run to the next. */
export class Harness {
  private readonly deployments = new Map<Topology, Deployment>();
  private readonly writers: WriterProcess[];
  private readonly runners: RunnerPool;

  constructor(mutation?: string) {
    this.runners = new RunnerPool(mutation);
    this.writers = [new WriterProcess(mutation), new WriterProcess(mutation)];
  }

  /** Resolves to the number of calls that were checked. */
  async run(scenario: Scenario) {
    const { seed, job, step, passing, from, to, kind, topology, hasTtl } = scenario;
    const [together, oldCopy] = [kind === 'in place', kind === 'freeing' ? ('free' as const) : undefined];
    const fault = FAULTS[scenario.name]!;
    const deployment = this.deployments.get(topology) ?? (await STARTERS[topology]());
    this.deployments.set(topology, deployment);
    await deployment.reset();

    const [key, { redis, site }] = [`{run:${seed}}`, deployment];
    const subject = SUBJECTS[scenario.subject](redis, key);
    const initial = initialContents(subject);
    await subject.fill(redis, key, [...initial]);
    if (hasTtl) await redis.expire(key, 3600);
    await split(redis, key, from, { together });
    await deployment.replicated();
    // The writers work flat out, and learn nothing while a runner is only starting.
    await this.runners.prepare(job === 'abort' ? 2 : 1);

    const scene = new Scene(
      deployment,
      this.writers,
      { site, key, subject: scenario.subject, job, shards: to, together, oldCopy, trap: { step, passing } },
      seeded(seed + 1),
      this.runners,
    );
    // After a lost increment, any of very many values would be plausible.
    const task = {
      site,
      key,
      subject: scenario.subject,
      fields: WRITTEN_FIELDS,
      without: fault.isFailover || fault.endsKey ? ['add' as const] : [],
      renews: hasTtl && !fault.endsKey,
      // Spread shards take such transactions on one server, where the end of a key or a failover may take them one by one.
      banks: together || (site.kind === 'standalone' && !fault.endsKey),
    };
    this.writers.forEach((writer, index) =>
      writer.begin({ ...task, seed: seed * 10 + index, usesNodeRedis: index === 1 && seed % 3 === 0 }),
    );
    const failure = await this.play(scene, scenario).then(
      () => undefined,
      (error: Error) => error,
    );
    await scene.end();
    const reports = await Promise.all(this.writers.map((writer) => writer.stop()));

    const calls = reports.flatMap((report) => report.calls);
    const reader = SUBJECTS[scenario.subject](deployment.connect(), key);
    const final = failure ? undefined : await reader.contents();
    const length = final?.size;
    const sums = reports.flatMap(({ bank }) => bank.sums);
    checkSums(final ? [...sums, closeAccounts(final, scenario.subject)] : sums);
    checkHistory(calls, initial, final, scene.events, fault.isFailover);
    if (failure) {
      this.deployments.delete(topology);
      await deployment.stop();
      throw failure;
    }
    if ((await reader.length()) !== length) throw new Violation('The length differs from the contents');
    assert.deepEqual(
      reports
        .flatMap((report) => report.errors)
        .filter((error) => !fault.errors?.test(error))
        .slice(0, 3),
      [],
    );
    if (!fault.errors) assert.deepEqual(reports.flatMap(({ bank }) => bank.errors).slice(0, 3), []);
    assert.equal(sums.length > 0, task.banks);
    const expiring = await expiringPieces(deployment);
    if (expiring.length > 0) throw new Violation(`These have a TTL: ${expiring.join(' ')}`);
    if (!fault.isFailover && !fault.isFlush) await assertCollectionLeavesNothing(scene, reader);
    return {
      calls: calls.length,
      unknown: calls.filter((call) => call.end === null).length,
      audits: sums.length,
    };
  }

  async stop() {
    await Promise.all([
      ...this.writers.map(({ child }) => kill(child)),
      this.runners.stop(),
      ...[...this.deployments.values()].map((deployment) => deployment.stop()),
    ]);
  }

  private async play(scene: Scene, { name, job, kind }: Scenario) {
    const { deployment, task } = scene;
    await scene.traffic();
    if (job === 'cleanup') await scene.expect(scene.startRunner({ job: 'split' }));
    if (job === 'abort') {
      const aborted = scene.startRunner({
        job: 'split',
        trap: { step: HALFWAY[kind], passing: 2 },
      });
      await aborted.halted;
      await scene.traffic();
      await aborted.kill();
      await scene.dropLease();
    }
    scene.runner = scene.startRunner({ trap: task.trap });
    await scene.runner.halted;
    await scene.traffic();

    await FAULTS[name]!.strike(scene);

    await scene.traffic();
    await cleanupKey(deployment.redis, task.key);
    await scene.traffic();
    assert.equal((await keyStatus(deployment.redis, task.key)).phase, 'rest');
  }
}

/** The key ends in one of three ways, and only the collector sees to what is left. */
async function assertCollectionLeavesNothing(scene: Scene, { wrapper }: Subject) {
  const { deployment, task, random } = scene;
  const endings = [() => wrapper.del(), () => deployment.redis.del(task.key), () => wrapper.pexpire(2)];
  await random.pick(endings)();
  await until('the key is gone', async () => (await deployment.redis.exists(task.key)) === 0);
  for (let day = 0; day < 6; day++) await scene.collectNextDay();
  const left = await leftovers(deployment);
  if (left.length > 0) throw new Violation(`These stay for ever: ${left.join(' ')}`);
}
