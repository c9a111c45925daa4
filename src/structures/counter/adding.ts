import { unreadable } from '../../layout/formats';
import type { KeyNames } from '../../layout/names';
import { exactlyOnce } from '../../layout/once';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { isReplyError } from '../../redis/failures';
import { fanOutOver, rotated } from '../../redis/fan-out';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import { type Bucket, bucketsOf } from './buckets';
import { Outdated, tooLarge } from './failures';
import { openBucket } from './life';
import * as scripts from './scripts';
import { type CounterState, readState } from './state';
import { tally } from './tally';

/** Adds that were made while an earlier one was under way. They go as one. */
interface Batch {
  amount: number;
  /** False if the sum does not fit. */
  readonly fits: Promise<boolean>;
}

/**
 * Adds to the buckets of one life. An add is admitted at the key first, in one step, so a refused one applies
 * nothing. Once admitted it is never repeated: if the life then ends, the add came just before that.
 */
export class Adding {
  /** At least this much has been taken in this life. */
  private taken = 0n;
  private waiting: Batch | undefined;
  private lastBatch: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    private readonly state: CounterState,
    private readonly buckets: Bucket[],
  ) {}

  async add(amount: number): Promise<void> {
    const canJoin = this.waiting !== undefined && Number.isSafeInteger(this.waiting.amount + amount);
    const batch = canJoin ? this.waiting! : this.newBatch();
    batch.amount += amount;
    if (await batch.fits) return;
    // It may have been refused only for the company that it was in.
    const fitsAlone = batch.amount > amount && (await this.afterLastBatch(() => this.apply(amount)));
    if (!fitsAlone) throw tooLarge(this.names);
  }

  private newBatch(): Batch {
    const start = (): Promise<boolean> => {
      if (this.waiting === batch) this.waiting = undefined;
      return this.apply(batch.amount);
    };
    const batch: Batch = { amount: 0, fits: this.afterLastBatch(start) };
    this.waiting = batch;
    return batch;
  }

  private afterLastBatch(work: () => Promise<boolean>): Promise<boolean> {
    const result = this.lastBatch.then(work, work);
    this.lastBatch = result;
    return result;
  }

  /** Spreads `amount` evenly. False if it does not fit. */
  private async apply(amount: number): Promise<boolean> {
    const isAdmitted = this.state.marker ? await this.book(amount) : await this.fitsOldForm(amount);
    if (!isAdmitted) return false;
    const { length } = this.buckets;
    const remainder = amount % length;
    const evenShare = (amount - remainder) / length;
    const shares = rotated(this.buckets)
      .slice(0, amount)
      .map((bucket, at) => ({ bucket, share: at < remainder ? evenShare + 1 : evenShare }));
    await fanOutOver(shares, ({ bucket, share }) => this.addShare(bucket, share), length);
    return true;
  }

  private async book(amount: number): Promise<boolean> {
    if (await this.bookWithKnownTakes(amount)) return true;
    const { taken } = await tally(this.connection, this.names, this.buckets);
    this.taken = taken;
    return this.bookWithKnownTakes(amount);
  }

  private async bookWithKnownTakes(amount: number): Promise<boolean> {
    const { connection, names, state } = this;
    const home = this.buckets[0]!;
    const args = [state.holder, home.owner[0], amount, String(this.taken) as Bytes];
    const reply = await this.once(scripts.book, home.slot, [names.key, home.ledger], args);
    if (reply !== null) return Number(reply) === 1;
    // The life has ended, or else the first bucket was evicted.
    await openBucket(connection, names, home);
    throw new Outdated();
  }

  /** Clients of 0.2.0 book nothing, so while they may share the counter, only its total can tell. */
  private async fitsOldForm(amount: number): Promise<boolean> {
    const { connection, names } = this;
    const { total } = await tally(connection, names, this.buckets);
    const { life, stored } = await readState(connection, names);
    if (!life || stored !== this.state.stored) throw new Outdated();
    return Number.isSafeInteger(total + amount);
  }

  private async addShare(first: Bucket, share: number): Promise<void> {
    const { connection, names } = this;
    let bucket = first;
    while (!(await this.addIfOpen(bucket, share))) {
      const life = await openBucket(connection, names, bucket);
      if (!life) return;
      bucket = bucketsOf(names, life)[bucket.index]!;
    }
  }

  private async addIfOpen({ slot, key, ledger, owner }: Bucket, share: number): Promise<boolean> {
    try {
      // New stock goes only where the life's id is, even if the life has inherited the bucket.
      return (await this.once(scripts.add, slot, [key, ledger], [owner[0], '', share])) !== null;
    } catch (error) {
      // The old form's first bucket is the user's key, which may have been converted or replaced.
      if (key === this.names.key && isReplyError(error, 'WRONGTYPE')) return false;
      // Other shares may be in, so this must not pass for a refusal, after which the add would be repeated.
      if (isReplyError(error, 'WRONGTYPE')) unreadable(quoted(this.names.key), 'bucket');
      throw error;
    }
  }

  private once(script: Script, slot: number, keys: Bytes[], args: Arg[]): Promise<number | null> {
    return exactlyOnce(this.connection, this.names, slot, 'briefly', (run) => run(script, keys, args));
  }
}
