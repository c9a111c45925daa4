import assert from 'node:assert/strict';
import { cleanupKey, keyStatus, repairKey } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { DAY_MS, runCollector } from '../support/collecting';
import { split } from '../support/data';
import type { Deployment } from '../support/deployment';
import type { seeded } from '../support/random';
import { Stepper } from '../support/stepper';
import { timePasses, until } from '../support/wait';
import { type KeyEvent, now } from './history';
import type { KeyAction } from './key-actions';
import { type RunnerPool, RunnerProcess, type WriterProcess } from './processes';
import type { RunnerTask } from './runner-process';

/** One run as a fault sees it: the servers, the writers, and a runner that is halted before some step. */
export class Scene {
  runner!: RunnerProcess;
  readonly events: KeyEvent[] = [];
  private days = 0;
  private readonly runners: RunnerProcess[] = [];

  constructor(
    readonly deployment: Deployment,
    readonly writers: WriterProcess[],
    readonly task: RunnerTask,
    readonly random: ReturnType<typeof seeded>,
    private readonly pool: RunnerPool,
  ) {}

  get names() {
    return StoredKey.of(this.deployment.redis, this.task.key).names;
  }

  startRunner(changes: Partial<RunnerTask> = {}) {
    const runner = new RunnerProcess({ ...this.task, trap: undefined, ...changes }, this.pool);
    this.runners.push(runner);
    return runner;
  }

  /** Waits until each writer that is awake has had `count` more calls answered, or failed. */
  async traffic(what: 'calls' | 'errors' = 'calls', count = 100) {
    const follow = async (writer: WriterProcess) => {
      const due = (await writer.count())[what] + count;
      await until(`a writer has ${due} ${what}`, async () => (await writer.count())[what] >= due, 30_000);
    };
    await Promise.all(this.writers.filter(({ isFrozen }) => !isFrozen).map(follow));
  }

  /** Has one of the writers delete, shorten or rename the key, beside its other calls. */
  async act(action: KeyAction) {
    const event = await this.random.pick(this.writers).act(action);
    if (event) this.events.push(event);
    await this.traffic();
  }

  /** For a raw command or a flush, which every client must have noticed `withinMs` after it. */
  async strikeRaw(command: () => Promise<unknown>, withinMs: number) {
    const start = now();
    await command();
    const end = now() + withinMs * 1000;
    this.events.push({ start, end, blurs: true });
    // The checker accepts any reply in this span, so the writers need only go on enough to notice the command.
    for (const writer of this.writers) writer.pace(5);
    await timePasses(withinMs);
    for (const writer of this.writers) writer.pace(0);
    await this.traffic();
  }

  async withWritersFrozen(work: () => Promise<void>) {
    for (const writer of this.writers) writer.freeze(true);
    try {
      await work();
    } finally {
      for (const writer of this.writers) writer.freeze(false);
    }
  }

  /** Each collection is a day later than the one before, so that it finds every entry due. */
  collectNextDay(redis = this.deployment.redis) {
    return runCollector(redis, ++this.days * (DAY_MS + 1000));
  }

  /** A collector that takes a step only when it is told to. One that is left alone is as good as killed. */
  startCollector() {
    return new Stepper(this.deployment.connect(), (client) => this.collectNextDay(client));
  }

  /** Saves waiting for a lease to run out, and lets rival runners work at the same time. */
  async dropLease() {
    await this.deployment.redis.hdel(this.names.progress, 'runner');
  }

  /** Lets the halted runner go on to its end, which must be success or one of `allowed`. */
  async release(...allowed: string[]) {
    this.runner.go();
    await this.expect(this.runner, ...allowed);
  }

  async expect(runner: RunnerProcess, ...allowed: string[]) {
    await until('the runner ends', async () => runner.isOver || (await this.dropLease(), false), 40_000);
    const outcome = await runner.outcome;
    assert.ok(
      ['done', ...allowed].some((start) => outcome.startsWith(start)),
      outcome,
    );
  }

  /** What the operator does after a stop: the same command again. */
  runAgain(...allowed: string[]) {
    return this.expect(this.startRunner(), ...allowed);
  }

  /** Two more moves and their cleanup, for something frozen to sleep through. On one server they are of either kind. */
  async laterMoves() {
    const { redis, site } = this.deployment;
    for (const shards of [this.random.pick([2, 5]), this.random.pick([1, 3, 4])]) {
      await this.dropLease();
      const together = site.kind === 'cluster' ? this.task.together : this.random.below(2) === 1;
      await split(redis, this.task.key, shards, {
        together,
        oldCopy: this.random.pick([undefined, 'free'] as const),
      });
      if (this.random.below(2)) await cleanupKey(redis, this.task.key);
    }
  }

  /** Follows the docs after a failover: repair, then finish whatever `status` shows. */
  async recover() {
    const { redis } = this.deployment;
    const { key } = this.task;
    await this.dropLease();
    await repairKey(redis, key, { choice: 'restore' });
    const { phase, shards } = await keyStatus(redis, key);
    if (phase !== 'rest')
      await this.expect(
        this.startRunner({ job: phase === 'reverting' ? 'abort' : 'split', shards }),
        'MOVE_ABORTED',
      );
  }

  async end() {
    await Promise.all(this.runners.map((runner) => runner.kill()));
  }
}
