import { hasCode } from '../../errors';
import { mayHaveEvicted } from '../../layout/eviction';
import { DAY_MS } from '../../layout/manifest-scripts';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { type Appointment, deadlineIn, type IndexEntry, scoreOf } from './entries';
import { indexOf } from './key-index';
import { waitForReplicas } from './replica-wait';

// A *look* is the collector's visit to one key. It frees what is left if the key has ended, and says when to look again.

/** An entry whose key is not found stays this long, in case it was put there for a key that is about to be written. */
export const LINGER_MS = 60_000;
const LOOKS_AT_ONCE = 16;
const CLAIMED_AT_ONCE = 16;
const SOONEST_MS = 1000;
/** PEXPIRETIME's reply for a key that does not exist. */
const NO_KEY = -2;

/**
 * The outcome of a look: when to look again, 'freed' if it freed the last of the key, or 'not found' if nothing was
 * there.
 */
export type Verdict = Appointment | 'freed' | 'not found';

/** The rest of a look, which must wait until the replicas have all that was written so far. */
export type AfterBarrier = () => Promise<Verdict>;

/**
 * Frees what is left of a key that has ended. It must be safe to kill at any point, and to run in several processes at
 * once.
 */
export type Keeper = (
  connection: Connection,
  entry: IndexEntry,
  now: number,
) => Promise<Verdict | AfterBarrier>;

const keepers = new Map<string, Keeper>();

/** Registers the keeper for a kind of entry. Each structure does so itself, since this layer cannot import it. */
export function defineKeeper(kind: string, keeper: Keeper): void {
  keepers.set(kind, keeper);
}

/**
 * Whether an entry that is not due deserves a look now. It does if its key is gone, or if the key's TTL was added,
 * removed or shortened since it was listed, as a raw command may do.
 */
export async function isSuspect(connection: Connection, { key, reason, at }: IndexEntry): Promise<boolean> {
  const reply = Number(await connection.call('PEXPIRETIME', key));
  if (reply === NO_KEY) return true;
  const deadline = deadlineIn(reply);
  if (deadline === null) return reason === 'deadline';
  return reason === 'routine' || scoreOf({ at: deadline, reason }) < at;
}

/**
 * Until when to keep the data of a key that is gone, in case a raw DEL or RENAME was a mistake. Undefined if the data
 * is to be freed now: the key has expired, may have been evicted, or has been kept for a day already.
 */
export async function graceFor(
  connection: Connection,
  { reason, at }: IndexEntry,
  now: number,
): Promise<Appointment | undefined> {
  if (reason === 'routine') return { at: now + DAY_MS, reason: 'overdue' };
  if (reason !== 'deadline' || at <= now || (await mayHaveEvicted(connection))) return undefined;
  return { at: Math.min(at, now + DAY_MS), reason: 'overdue' };
}

/** Looks at entries, and moves each on or removes it. A look that fails does not stop the others. */
export class Looks {
  private readonly waiting = new Map<IndexEntry, AfterBarrier>();
  private readonly failures: unknown[] = [];

  constructor(
    readonly connection: Connection,
    private readonly clock: () => number,
  ) {}

  async at(entries: readonly IndexEntry[]): Promise<void> {
    await fanOutOver(entries, (entry) => this.take(entry, () => this.begin(entry)), LOOKS_AT_ONCE);
  }

  /**
   * Claims and looks at what is due in `lists`, `count` entries from each at a time, until none is left or `mayGoOn`
   * says no.
   */
  async atDue(
    lists: readonly Bytes[],
    mayGoOn: () => boolean | Promise<boolean>,
    count = CLAIMED_AT_ONCE,
  ): Promise<void> {
    const index = indexOf(this.connection);
    let due = lists;
    while (due.length > 0) {
      const claimed = await fanOutOver(due, (list) => index.claim(list, count, this.now));
      await this.at(claimed.flat());
      due = due.filter((_, at) => claimed[at]!.length === count);
      if (!(await mayGoOn())) return;
    }
  }

  /**
   * Looks at the suspects in a sample of `list`, and resolves to whether there were any. It skips `newKey`, which may
   * not exist yet.
   */
  async atSample(list: Bytes, count: number, newKey?: Bytes): Promise<boolean> {
    const { connection } = this;
    const drawn = await indexOf(connection).sample(list, count);
    const areSuspects = await fanOutOver(
      drawn,
      async (entry) => entry.key !== newKey && isSuspect(connection, entry),
    );
    const suspects = drawn.filter((_, at) => areSuspects[at]);
    await this.at(suspects);
    return suspects.length > 0;
  }

  /** Ends the looks that wait for the replicas, and throws the first failure of any look. */
  async finish(): Promise<void> {
    const [first] = this.waiting.keys();
    if (first) {
      await waitForReplicas(this.connection, first.key);
      await fanOutOver([...this.waiting], ([entry, rest]) => this.take(entry, rest), LOOKS_AT_ONCE);
    }
    if (this.failures.length > 0) throw this.failures[0];
  }

  private get now(): number {
    return this.clock();
  }

  /** Takes one step of a look, and moves the entry on unless the look has more to do after the barrier. */
  private async take(entry: IndexEntry, step: () => Promise<Verdict | AfterBarrier>): Promise<void> {
    try {
      const outcome = await step().catch((error: unknown) => this.passOverUnreadable(error));
      if (typeof outcome === 'function') this.waiting.set(entry, outcome);
      else await indexOf(this.connection).moveOn(entry, this.nextFor(entry, outcome));
    } catch (error) {
      this.failures.push(error);
    }
  }

  private begin(entry: IndexEntry): Promise<Verdict | AfterBarrier> {
    const [kind] = entry.kind.split(':');
    const keeper = keepers.get(kind!);
    // A later release may know of more kinds.
    if (!keeper) return Promise.resolve({ at: this.now + LINGER_MS, reason: 'overdue' });
    return keeper(this.connection, entry, this.now);
  }

  /**
   * The verdict for a key that is damaged or in a newer format: free nothing, and look again in a day. `status` and
   * `scan` report such a key.
   */
  private passOverUnreadable(error: unknown): Verdict {
    if (!hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) throw error;
    return { at: this.now + DAY_MS, reason: 'routine' };
  }

  /** An entry's next appointment, or undefined if it is to be removed. */
  private nextFor({ reason }: IndexEntry, verdict: Verdict): Appointment | undefined {
    const soon: Appointment = { at: this.now + SOONEST_MS, reason: 'overdue' };
    if (verdict === 'freed') return undefined;
    // A key may outlive its deadline by our clock, if its own node has a slower one.
    if (verdict !== 'not found') return verdict.at > this.now ? verdict : soon;
    if (reason === 'gone') return undefined;
    // A sample often meets a key just as it is being made, so one that is not found gets two more looks.
    return reason === 'overdue' ? { at: this.now + LINGER_MS, reason: 'gone' } : soon;
  }
}
