import { type Rehearsal, rehearsalMs, type RehearsalOptions, rehearse } from '../move/rehearsal/rehearse';
import type { Connection } from '../redis/connection';
import type { Migration } from './migration';

/** For a plan that an operator reads and then agrees to. */
const GOOD_FOR_MS = 60_000;

/** One look at the traffic serves all the migrations of a run. */
export class Rehearsals {
  private readonly done = new Map<Migration, { rehearsal: Promise<Rehearsal>; at: number }>();

  constructor(
    private readonly connection: Connection,
    private readonly options: RehearsalOptions,
  ) {}

  /** `others` are those that the run will come to. Undefined if there is to be no rehearsal. */
  of(migration: Migration, others: readonly Migration[]): Promise<Rehearsal> | undefined {
    const ms = rehearsalMs(this.options);
    if (ms === 0) return undefined;
    const isDue = (one: Migration): boolean =>
      one.watched !== undefined && !(performance.now() < (this.done.get(one)?.at ?? NaN) + GOOD_FOR_MS);
    if (isDue(migration)) {
      const due = [...new Set([migration, ...others])].filter(isDue);
      const all = rehearse(
        this.connection,
        due.map((one) => one.watched!(this.connection)),
        ms,
        this.options.signal,
      );
      due.forEach((one, at) => {
        const rehearsal = all.then((results) => results[at]!);
        this.done.set(one, { rehearsal, at: performance.now() + ms });
        rehearsal.catch(() => this.done.delete(one));
      });
    }
    return this.done.get(migration)!.rehearsal;
  }

  /** At the end of a command. Only a plan's clean rehearsals are kept, for the run that follows it. */
  async forget(keepsClean: boolean): Promise<void> {
    for (const [migration, { rehearsal }] of this.done) {
      if (
        !keepsClean ||
        (await rehearsal.then(
          ({ callers }) => callers.length > 0,
          () => true,
        ))
      ) {
        this.done.delete(migration);
      }
    }
  }
}
