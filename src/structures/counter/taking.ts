import type { KeyNames } from '../../layout/names';
import { exactlyOnce } from '../../layout/once';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { isTransient, neverArrived } from '../../redis/failures';
import { fanOutOver, rotated } from '../../redis/fan-out';
import type { Script } from '../../redis/script';
import { absenceOf } from './absence';
import { type Bucket, bucketsOf } from './buckets';
import { Outdated, outOfReach } from './failures';
import { openBucket, randomId } from './life';
import * as scripts from './scripts';
import { KEY_IS_BUCKET } from './state';
import { isUnderWay, type Outbox, type OutboxReply } from './tally';

type TakeReply = [isTaken: number, stock?: Bytes, outbox?: OutboxReply];
type Attempt = TakeReply | 'not open' | 'unreachable';

function isTaken(attempt: Attempt): boolean {
  return Array.isArray(attempt) && Number(attempt[0]) === 1;
}

/**
 * Runs a script that takes from one bucket. It resolves to 'unreachable' only if the script surely did not run.
 * A lost reply rejects instead, since to go on to another bucket could take the stock twice.
 */
function attemptTake(
  connection: Connection,
  names: KeyNames,
  script: Script,
  { slot, key, account, lifeId, idIfNone }: Bucket,
  args: Arg[],
): Promise<Attempt> {
  return exactlyOnce(connection, names, slot, 'briefly', async (run, delivery): Promise<Attempt> => {
    try {
      const request = run<TakeReply | null>(script, [key, account], [lifeId, idIfNone, ...args]);
      return (await absenceOf(connection).watching(slot, request)) ?? 'not open';
    } catch (error) {
      if (neverArrived(error, delivery)) return 'unreachable';
      throw error;
    }
  });
}

/**
 * A take for a client that cannot read the record. It guesses that the buckets are in `slots`, and tries all but the
 * first.
 * Resolves to undefined if nothing was taken. Otherwise it resolves to the life's id in the bucket that it took from,
 * which is empty if that bucket has none.
 */
export async function takeByGuess(
  connection: Connection,
  names: KeyNames,
  slots: number[],
  amount: number,
): Promise<string | undefined> {
  const absence = absenceOf(connection);
  const guesses = bucketsOf(names, { format: KEY_IS_BUCKET, slots }).slice(1);
  for (const bucket of rotated(guesses)) {
    if (absence.isAway(bucket.slot)) continue;
    let id: Bytes;
    try {
      const reading = connection.call<Bytes | null>('HGET', bucket.account, 'life' as Bytes);
      id = (await absence.watching(bucket.slot, reading)) ?? ('' as Bytes);
    } catch (error) {
      if (isTransient(error)) continue;
      throw error;
    }
    const guessed: Bucket = { ...bucket, lifeId: id, idIfNone: id };
    const attempt = await attemptTake(connection, names, scripts.take, guessed, [amount]);
    if (isTaken(attempt)) return id;
  }
  return undefined;
}

type Outboxes = Map<Bucket, OutboxReply>;

/** What a take has learnt from the buckets that had too little. One that could not be reached is in neither map. */
interface Findings {
  readonly stocks: Map<Bucket, number>;
  readonly outboxes: Outboxes;
}

/** Which buckets are to send how much, so that `amount` comes together. */
function sharesOf(amount: number, stocks: Map<Bucket, number>): [bucket: Bucket, share: number][] {
  const shares: [Bucket, number][] = [];
  let left = amount;
  for (const [bucket, stock] of stocks) {
    const share = Math.min(stock, left);
    if (share > 0) shares.push([bucket, share]);
    left -= share;
  }
  return shares;
}

/** Takes from the buckets of one life. The caller checks that this life still lasts. See scripts.ts for transfers. */
export class Taking {
  private readonly first: Bucket;
  private readonly others: Bucket[];

  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    buckets: Bucket[],
  ) {
    this.first = buckets[0]!;
    this.others = buckets.slice(1);
  }

  async take(amount: number): Promise<boolean> {
    const { first, others } = this;
    // A search ends at the first bucket. Some takes start there too, so that it gets its share of the load.
    const startsAtFirst = !this.isAway(first) && Math.random() < 1 / (others.length + 1);
    if (startsAtFirst && isTaken(await this.attempt(scripts.takeFromFirst, first, [amount]))) return true;

    for (;;) {
      const findings: Findings = { stocks: new Map(), outboxes: new Map() };
      const missing = await this.search(amount, findings);
      if (missing === 0) return true;
      if (missing > sum(findings.stocks.values())) {
        const hasReachedAll = findings.stocks.size === others.length;
        if (hasReachedAll) return false;
        throw outOfReach(this.names);
      }
      // No bucket has enough, but together they do. Another take may get what is sent, and then this one starts again.
      const outboxes = await this.sendToFirst(missing, findings.stocks);
      const stillMissing = await this.takeFromFirst(amount, outboxes);
      if (stillMissing === 0) return true;
    }
  }

  /**
   * Tries to take the whole amount from one bucket. Resolves to 0 if it did, or else to how much the first bucket is
   * short. Stock only ever moves to the first bucket, so a search that looks there last misses none.
   */
  private async search(amount: number, findings: Findings): Promise<number> {
    const away = this.others.filter((bucket) => this.isAway(bucket));
    const present = rotated(this.others).filter((bucket) => !away.includes(bucket));
    if (await this.takeFromAny(present, amount, findings)) return 0;
    const missing = await this.takeFromFirst(amount, findings.outboxes);

    // A node that seems to be down is waited for only if the others have too little.
    if (away.length === 0 || missing <= sum(findings.stocks.values())) return missing;
    if (await this.takeFromAny(away, amount, findings)) return 0;
    return this.takeFromFirst(amount, findings.outboxes);
  }

  /** Tries the buckets one by one, and notes in `findings` what those with too little have. */
  private async takeFromAny(buckets: Bucket[], amount: number, findings: Findings): Promise<boolean> {
    for (const bucket of buckets) {
      const attempt = await this.attempt(scripts.take, bucket, [amount]);
      if (isTaken(attempt)) return true;
      if (attempt === 'not open') {
        findings.stocks.set(bucket, 0);
      } else if (attempt !== 'unreachable') {
        const [, stock, outbox] = attempt;
        findings.stocks.set(bucket, Math.max(0, Number(stock)));
        findings.outboxes.set(bucket, outbox!);
      }
    }
    return false;
  }

  /** Finishes the transfers in `outboxes`, and takes. Resolves to 0, or to how much the first bucket is short. */
  private async takeFromFirst(amount: number, outboxes: Outboxes): Promise<number> {
    const underWay = [...outboxes].filter((pair): pair is [Bucket, Outbox] => isUnderWay(pair[1]));
    const args = [amount, ...underWay.flatMap(([, outbox]) => outbox)];
    const attempt = await this.attempt(scripts.takeFromFirst, this.first, args);
    if (attempt === 'unreachable') throw outOfReach(this.names);
    if (attempt === 'not open') {
      // The life has ended, or else the first bucket was evicted.
      await openBucket(this.connection, this.names, this.first);
      throw new Outdated();
    }
    for (const [bucket, outbox] of underWay) this.acknowledge(bucket, outbox);
    const [, stock] = attempt;
    return isTaken(attempt) ? 0 : amount - Number(stock);
  }

  /**
   * Tells an outbox that its transfer has arrived. That only saves later takes some work, so it is not waited for, and
   * its failure must not fail a take that has its stock.
   */
  private acknowledge({ slot, account }: Bucket, [id, sent]: Outbox): void {
    this.connection.run(scripts.acknowledge, slot, [account], [id, sent]).catch(() => undefined);
  }

  /** Starts transfers of `amount` in all, and resolves to their outboxes. */
  private async sendToFirst(amount: number, stocks: Map<Bucket, number>): Promise<Outboxes> {
    const { connection } = this;
    const send = async ([bucket, share]: [Bucket, number]): Promise<[Bucket, OutboxReply]> => {
      const keys = [bucket.key, bucket.account];
      const args = [bucket.lifeId, bucket.idIfNone, share, randomId()];
      const outbox = await connection.run<OutboxReply | null>(scripts.sendToFirst, bucket.slot, keys, args);
      return [bucket, outbox ?? []];
    };
    try {
      return new Map(await fanOutOver(sharesOf(amount, stocks), send));
    } catch (error) {
      // Stock that was sent still counts, in its outbox, so a failure here has taken nothing.
      throw isTransient(error) ? outOfReach(this.names) : error;
    }
  }

  private isAway({ slot }: Bucket): boolean {
    return absenceOf(this.connection).isAway(slot);
  }

  private attempt(script: Script, bucket: Bucket, args: Arg[]): Promise<Attempt> {
    return attemptTake(this.connection, this.names, script, bucket, args);
  }
}
