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

/** One client's adds that were made while an earlier one was under way. Their sum is sent as one add. */
interface Batch {
  amount: number;
  /** False if the sum does not fit. */
  readonly fits: Promise<boolean>;
}

/**
 * Adds to the buckets of one life. An add is first *booked* in one step on the key's node, which checks that the life
 * goes on and that the count stays a safe integer. So a refused add applies nothing. A booked one is never
 * repeated: if the life ends meanwhile, the add counts as having come just before the end.
 */
export class Adding {
  /** At least this much has been taken in this life. It is read again only when an add seems not to fit. */
  private taken = 0n;
  /** The batch that has not started yet, and that further adds may join. */
  private waiting: Batch | undefined;
  private lastBatch: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    private readonly state: CounterState,
    private readonly buckets: Bucket[],
  ) {}

  async add(amount: number): Promise<void> {
    const batch = this.batchWithRoomFor(amount);
    batch.amount += amount;
    if (await batch.fits) return;
    // The sum was too much, but this add may fit by itself.
    const hadCompany = batch.amount > amount;
    const fitsAlone = hadCompany && (await this.afterLastBatch(() => this.apply(amount)));
    if (!fitsAlone) throw tooLarge(this.names);
  }

  private batchWithRoomFor(amount: number): Batch {
    const { waiting } = this;
    return waiting && Number.isSafeInteger(waiting.amount + amount) ? waiting : this.newBatch();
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
    // A small amount reaches only some of the buckets, so they are taken from a random one on.
    const receivers = rotated(this.buckets).slice(0, amount);
    const shares = receivers.map((bucket, at) => ({
      bucket,
      share: at < remainder ? evenShare + 1 : evenShare,
    }));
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
    const first = this.buckets[0]!;
    const args = [state.atKey, first.lifeId, amount, String(this.taken) as Bytes];
    const reply = await this.once(scripts.book, first.slot, [names.key, first.account], args);
    if (reply !== null) return Number(reply) === 1;
    // The life has ended, or else the first bucket was evicted.
    await openBucket(connection, names, first);
    throw new Outdated();
  }

  /**
   * Whether an add fits in a counter of the old form. Clients of 0.2.0 may share that counter and book nothing, so this
   * has to add up the buckets.
   */
  private async fitsOldForm(amount: number): Promise<boolean> {
    const { connection, names } = this;
    const { total } = await tally(connection, names, this.buckets);
    const { life, stored } = await readState(connection, names);
    if (!life || stored !== this.state.stored) throw new Outdated();
    return Number.isSafeInteger(total + amount);
  }

  /**
   * Adds a share to one bucket, and first opens the bucket if this life has not used it yet. If the life has ended, the
   * share is dropped.
   */
  private async addShare(chosen: Bucket, share: number): Promise<void> {
    const { connection, names } = this;
    let bucket = chosen;
    while (!(await this.addIfOpen(bucket, share))) {
      const life = await openBucket(connection, names, bucket);
      if (!life) return;
      bucket = bucketsOf(names, life)[bucket.index]!;
    }
  }

  private async addIfOpen({ slot, key, account, lifeId }: Bucket, share: number): Promise<boolean> {
    try {
      // No `idIfNone` is passed: new stock goes only into a bucket that bears the life's id, even an inherited one.
      const reply = await this.once(scripts.add, slot, [key, account], [lifeId, '', share]);
      return reply !== null;
    } catch (error) {
      if (!isReplyError(error, 'WRONGTYPE')) throw error;
      // The old form's first bucket is the user's key, which may have been converted or replaced.
      if (key === this.names.key) return false;
      // The WRONGTYPE must not be passed on: the caller would repeat the whole add, although other shares may be in
      // already.
      return unreadable(quoted(this.names.key), 'bucket');
    }
  }

  private once(script: Script, slot: number, keys: Bytes[], args: Arg[]): Promise<number | null> {
    return exactlyOnce(this.connection, this.names, slot, 'briefly', (run) => run(script, keys, args));
  }
}
