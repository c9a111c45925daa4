import { type Rehearsal, rehearsalMs, type RehearsalOptions, rehearse } from '../move/rehearsal/rehearse';
import type { Connection } from '../redis/connection';
import type { Migration } from './migration';

/** How long a rehearsal stays valid: enough for an operator to read a plan and agree to it. */
const GOOD_FOR_MS = 60_000;

/**
 * The rehearsals of a run's migrations. They share one watch of the traffic, so that the run does not wait for each in
 * turn.
 */
export class Rehearsals {
  private readonly done = new Map<Migration, { rehearsal: Promise<Rehearsal>; validUntil: number }>();

  constructor(
    private readonly connection: Connection,
    private readonly options: RehearsalOptions,
  ) {}

  /**
   * The rehearsal of `migration`, or undefined if rehearsals are turned off. If there is no valid one yet, a new one
   * starts, and also covers `others`: the other migrations of the run.
   */
  of(migration: Migration, others: readonly Migration[]): Promise<Rehearsal> | undefined {
    const ms = rehearsalMs(this.options);
    if (ms === 0) return undefined;
    if (this.isDue(migration)) {
      const due = [...new Set([migration, ...others])].filter((one) => this.isDue(one));
      this.start(due, ms);
    }
    return this.done.get(migration)!.rehearsal;
  }

  forgetAll(): void {
    this.done.clear();
  }

  /**
   * Call it at the end of a plan. It keeps the rehearsals that saw no caller, for the run that follows, and forgets the
   * others.
   */
  async keepOnlyClean(): Promise<void> {
    for (const [migration, { rehearsal }] of this.done) {
      const result = await rehearsal.catch(() => undefined);
      const isClean = result?.callers.length === 0;
      if (!isClean) this.done.delete(migration);
    }
  }

  private isDue(migration: Migration): boolean {
    if (migration.watched === undefined) return false;
    const last = this.done.get(migration);
    return !last || performance.now() >= last.validUntil;
  }

  private start(migrations: readonly Migration[], ms: number): void {
    const { connection } = this;
    const watched = migrations.map((migration) => migration.watched!(connection));
    const all = rehearse(connection, watched, ms, this.options.signal);
    for (const [at, migration] of migrations.entries()) {
      const rehearsal = all.then((results) => results[at]!);
      this.done.set(migration, { rehearsal, validUntil: performance.now() + ms + GOOD_FOR_MS });
      rehearsal.catch(() => this.done.delete(migration));
    }
  }
}
