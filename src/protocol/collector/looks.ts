import { hasCode } from '../../errors';
import { DAY_MS } from '../../layout/manifest-scripts';
import { StoredKey } from '../../layout/stored-key';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { Barrier } from '../barrier';
import { type Appointment, deadlineIn, type Entry, scoreOf } from './entries';
import { indexOf } from './key-index';

/** An entry whose key is not found stays this long, in case it was put there for a key that is about to be written. */
export const LINGER_MS = 60_000;
const LOOKS_AT_ONCE = 16;
const SOONEST_MS = 1000;

/** When to look at the key again; or that this look has freed the last of it; or that it found nothing of it. */
export type Verdict = Appointment | 'freed' | 'not found';

/** The rest of a look, which must wait until the replicas have all that was written so far. */
export type AfterBarrier = () => Promise<Verdict>;

/** Frees what is left of a key that has ended. It may be killed at any point, and may run beside itself. */
export type Keeper = (connection: Connection, entry: Entry, now: number) => Promise<Verdict | AfterBarrier>;

const keepers = new Map<string, Keeper>();

/** Each structure gives its own, since it lives in a layer above this one. */
export function defineKeeper(kind: string, keeper: Keeper): void {
  keepers.set(kind, keeper);
}

/** Whether an entry that is not due deserves a look: its key is gone, or a raw command has changed its TTL for the nearer. */
export async function isSuspect(connection: Connection, { key, reason, at }: Entry): Promise<boolean> {
  const reply = Number(await connection.call('PEXPIRETIME', key));
  if (reply === -2) return true;
  const deadline = deadlineIn(reply);
  if (deadline === null) return reason === 'deadline';
  return reason === 'routine' || scoreOf({ at: deadline, reason }) < at;
}

/** Looks at a batch of entries, and moves each on or removes it. */
export class Looks {
  constructor(
    private readonly connection: Connection,
    private readonly now: number,
  ) {}

  /** One key's failure keeps no other from its look. The first is thrown at the end. */
  async at(entries: readonly Entry[]): Promise<void> {
    const waiting = new Map<Entry, AfterBarrier>();
    const failures: unknown[] = [];
    const run = async (entry: Entry, step: () => Promise<Verdict | AfterBarrier>): Promise<void> => {
      try {
        const outcome = await step().catch((error: unknown) => this.passOverUnreadable(error));
        if (typeof outcome === 'function') waiting.set(entry, outcome);
        else await indexOf(this.connection).settle(entry, this.nextFor(entry, outcome));
      } catch (error) {
        failures.push(error);
      }
    };
    await fanOutOver(entries, (entry) => run(entry, () => this.begin(entry)), LOOKS_AT_ONCE);
    const [first] = waiting.keys();
    if (first) {
      await this.passBarrier(first.key);
      await fanOutOver([...waiting], ([entry, rest]) => run(entry, rest), LOOKS_AT_ONCE);
    }
    if (failures.length > 0) throw failures[0];
  }

  private begin(entry: Entry): Promise<Verdict | AfterBarrier> {
    const keeper = keepers.get(entry.kind.split(':')[0]!);
    // A later release may know of more kinds.
    if (!keeper) return Promise.resolve({ at: this.now + LINGER_MS, reason: 'overdue' });
    return keeper(this.connection, entry, this.now);
  }

  /** Nothing of a key that cannot be read is freed. `status` and `scan` report it. */
  private passOverUnreadable(error: unknown): Verdict {
    if (!hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) throw error;
    return { at: this.now + DAY_MS, reason: 'routine' };
  }

  private nextFor(entry: Entry, verdict: Verdict): Appointment | undefined {
    if (verdict === 'freed') return undefined;
    if (verdict === 'not found')
      return entry.reason === 'gone' ? undefined : { at: this.now + LINGER_MS, reason: 'gone' };
    // The key's own node may have a slower clock.
    return verdict.at > this.now ? verdict : { at: this.now + SOONEST_MS, reason: 'overdue' };
  }

  private async passBarrier(anyKey: Bytes): Promise<void> {
    const barrier = new Barrier(new StoredKey(this.connection, anyKey));
    await barrier.after(() => Promise.resolve()).finally(() => barrier.close());
  }
}

const CLAIMED_FROM_A_LIST = 16;

/** Looks at all that is due in `lists`, in batches, for as long as `mayGoOn`. */
export async function lookAtDue(
  connection: Connection,
  lists: readonly Bytes[],
  now: () => number,
  mayGoOn: () => boolean | Promise<boolean>,
): Promise<void> {
  const index = indexOf(connection);
  let due = lists;
  while (due.length > 0 && (await mayGoOn())) {
    const claimed = await fanOutOver(due, (list) => index.claim(list, CLAIMED_FROM_A_LIST, now()));
    await new Looks(connection, now()).at(claimed.flat());
    due = due.filter((_, at) => claimed[at]!.length === CLAIMED_FROM_A_LIST);
  }
}
