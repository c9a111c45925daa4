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

/** 'unreachable' only if it surely took nothing. To go on after a lost reply could take the stock twice. */
function attemptTake(
  connection: Connection,
  names: KeyNames,
  script: Script,
  { slot, key, ledger, owner }: Bucket,
  args: Arg[],
): Promise<Attempt> {
  return exactlyOnce(connection, names, slot, 'briefly', async (run, delivery): Promise<Attempt> => {
    try {
      const request = run<TakeReply | null>(script, [key, ledger], [...owner, ...args]);
      return (await absenceOf(connection).watching(slot, request)) ?? 'not open';
    } catch (error) {
      if (neverArrived(error, delivery)) return 'unreachable';
      throw error;
    }
  });
}

/**
 * For a client that cannot read the record. It takes from a bucket other than the first that is in one of `slots`.
 * Resolves to the id of that bucket's life, which is empty if it has none, or to undefined if nothing was taken.
 */
export async function takeByGuess(
  connection: Connection,
  names: KeyNames,
  slots: number[],
  amount: number,
): Promise<string | undefined> {
  const absence = absenceOf(connection);
  for (const bucket of rotated(bucketsOf(names, { format: KEY_IS_BUCKET, slots }).slice(1))) {
    if (absence.isAway(bucket.slot)) continue;
    let id: Bytes;
    try {
      const reading = connection.call<Bytes | null>('HGET', bucket.ledger, 'life' as Bytes);
      id = (await absence.watching(bucket.slot, reading)) ?? ('' as Bytes);
    } catch (error) {
      if (isTransient(error)) continue;
      throw error;
    }
    const guessed: Bucket = { ...bucket, owner: [id, id] };
    if (isTaken(await attemptTake(connection, names, scripts.take, guessed, [amount]))) return id;
  }
  return undefined;
}

/** Takes from the buckets of one life. The caller checks that this life still lasts. See scripts.ts for transfers. */
export class Taking {
  private readonly home: Bucket;
  private readonly others: Bucket[];

  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    buckets: Bucket[],
  ) {
    this.home = buckets[0]!;
    this.others = buckets.slice(1);
  }

  /** Stock only ever moves to the first bucket, so a take that looks there last misses none. */
  async take(amount: number): Promise<boolean> {
    const { home, others } = this;
    const startsAtHome = !this.isAway(home) && Math.random() < 1 / (others.length + 1);
    if (startsAtHome && isTaken(await this.attempt(scripts.takeAtHome, home, [amount]))) return true;
    for (;;) {
      const stocks = new Map<Bucket, number>();
      const outboxes = new Map<Bucket, OutboxReply>();
      const visit = async (buckets: Bucket[]): Promise<boolean> => {
        for (const bucket of buckets) {
          const reply = await this.attempt(scripts.take, bucket, [amount]);
          if (isTaken(reply)) return true;
          if (reply === 'not open') stocks.set(bucket, 0);
          if (!Array.isArray(reply)) continue;
          stocks.set(bucket, Math.max(0, Number(reply[1])));
          outboxes.set(bucket, reply[2]!);
        }
        return false;
      };
      const away = others.filter((bucket) => this.isAway(bucket));
      if (await visit(rotated(others).filter((bucket) => !away.includes(bucket)))) return true;
      let missing = await this.takeAtHome(amount, outboxes);
      if (missing > sum(stocks.values()) && away.length > 0) {
        if (await visit(away)) return true;
        missing = await this.takeAtHome(amount, outboxes);
      }
      if (missing > sum(stocks.values()) && stocks.size < others.length) throw outOfReach(this.names);
      if (missing === 0 || missing > sum(stocks.values())) return missing === 0;
      if ((await this.takeAtHome(amount, await this.sendHome(stocks, missing))) === 0) return true;
    }
  }

  /** Finishes the transfers in `outboxes` first. Resolves to 0, or to how much the first bucket is short. */
  private async takeAtHome(amount: number, outboxes: Map<Bucket, OutboxReply>): Promise<number> {
    const underWay = [...outboxes].filter((pair): pair is [Bucket, Outbox] => isUnderWay(pair[1]));
    const args = [amount, ...underWay.flatMap(([, outbox]) => outbox)];
    const reply = await this.attempt(scripts.takeAtHome, this.home, args);
    if (reply === 'unreachable') throw outOfReach(this.names);
    if (reply === 'not open') {
      // The life has ended, or else the first bucket was evicted.
      await openBucket(this.connection, this.names, this.home);
      throw new Outdated();
    }
    // This only saves later takes some work, so it must not fail one that has its stock.
    for (const [{ slot, ledger }, [id, sent]] of underWay) {
      this.connection.run(scripts.acknowledge, slot, [ledger], [id, sent]).catch(() => undefined);
    }
    return isTaken(reply) ? 0 : amount - Number(reply[1]);
  }

  private async sendHome(stocks: Map<Bucket, number>, amount: number): Promise<Map<Bucket, OutboxReply>> {
    const shares: [Bucket, number][] = [];
    for (const [bucket, stock] of stocks) {
      if (stock > 0 && amount > 0) shares.push([bucket, Math.min(stock, amount)]);
      amount -= stock;
    }
    const send = async ([bucket, share]: [Bucket, number]): Promise<[Bucket, OutboxReply]> => {
      const { slot, key, ledger, owner } = bucket;
      const args = [...owner, share, randomId()];
      const outbox = await this.connection.run<OutboxReply | null>(
        scripts.sendHome,
        slot,
        [key, ledger],
        args,
      );
      return [bucket, outbox ?? []];
    };
    try {
      return new Map(await fanOutOver(shares, send));
    } catch (error) {
      // What was sent stays visible, so a failure here has taken nothing.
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
