import { type Rehearsal, rehearsalMs, type RehearsalOptions, rehearse } from '../move/rehearsal/rehearse';
import type { Connection } from '../redis/connection';
import type { Migration } from './migration';

/** How long a rehearsal stays valid: enough for an operator to read a plan and agree to it. */
const GOOD_FOR_MS = 60_000;

/** One look at the traffic serves all the migrations of a run. */
export class Rehearsals {
  private readonly done = new Map<Migration, { rehearsal: Promise<Rehearsal>; validUntil: number }>();

  constructor(
    private readonly connection: Connection,
    private readonly options: RehearsalOptions,
  ) {}

  /**
   * The rehearsal of `migration`, or undefined if there is to be none. If it has to be made now, it covers `others` too:
   * the migrations that the run will come to.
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

  /** For the end of a plan: the rehearsals that saw no caller serve the run that follows it. */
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
