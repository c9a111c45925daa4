import type { KeyNames } from '../../layout/names';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import type { Bucket } from './buckets';
import { notACounter } from './failures';

/** A bucket's transfers to the first bucket. See scripts.ts. */
export type Outbox = [id: Bytes, sent: Bytes, arrived: Bytes];
export type OutboxReply = Outbox | null[];

/** Whether the outbox has sent more than it knows to have arrived. */
export function isUnderWay(outbox: OutboxReply): outbox is Outbox {
  return outbox[1] !== outbox[2];
}

/** What the buckets of one life hold. It is exact if no write overlaps the reading. */
export interface Tally {
  /** The count, including stock that is on its way to the first bucket. It may be past the largest safe integer. */
  readonly total: number;
  readonly inFirstBucket: number;
  /** All that was ever taken in this life. */
  readonly taken: bigint;
}

/** What one bucket has. */
interface Contents {
  readonly stock: string;
  readonly taken: bigint;
  readonly outbox: OutboxReply;
}

const ACCOUNT_FIELDS = ['life', 'taken', 'id', 'sent', 'arrived'] as Bytes[];

/** The account is read first, so that a bucket which is being opened does not show the stock of an earlier life. */
async function contentsOf(connection: Connection, bucket: Bucket): Promise<Contents> {
  const [fields, stock] = await Promise.all([
    connection.call<(Bytes | null)[]>('HMGET', bucket.account, ...ACCOUNT_FIELDS),
    connection.call<Bytes | null>('GET', bucket.key),
  ]);
  const [life, taken, ...outbox] = fields;
  const isOfThisLife = (life ?? bucket.idIfNone) === bucket.lifeId;
  if (stock === null || !isOfThisLife) return { stock: '0', taken: 0n, outbox: [] };
  return { stock, taken: BigInt(taken ?? 0), outbox: outbox as OutboxReply };
}

/** How much has left a bucket by this outbox, and is not yet in the first bucket. */
async function onItsWay(connection: Connection, first: Bucket, [id, sent, arrived]: Outbox): Promise<number> {
  const credited = (await connection.call<Bytes | null>('HGET', first.account, id)) ?? 0;
  const unacknowledged = Number(BigInt(sent) - BigInt(arrived));
  const uncredited = Number(BigInt(sent) - BigInt(credited));
  return Math.max(0, Math.min(unacknowledged, uncredited));
}

export async function tally(connection: Connection, names: KeyNames, buckets: Bucket[]): Promise<Tally> {
  const contents = await fanOutOver(buckets, (bucket) => contentsOf(connection, bucket));
  if (!contents.every(({ stock }) => /^-?\d+$/.test(stock))) throw await notACounter(connection, names);
  const stocks = contents.map(({ stock }) => Number(stock));
  const underWay = contents.map(({ outbox }) => outbox).filter(isUnderWay);
  const transfers = await fanOutOver(underWay, (outbox) => onItsWay(connection, buckets[0]!, outbox));
  return {
    total: sum(stocks) + sum(transfers),
    inFirstBucket: stocks[0]!,
    taken: contents.reduce((soFar, { taken }) => soFar + taken, 0n),
  };
}
