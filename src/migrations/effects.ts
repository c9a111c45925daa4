import { memoryOf } from '../collections/memory-usage';
import type { SplitPlan } from '../move/plan/plan';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';

/** What `boundList` does to one list. */
export interface ListPlan {
  key: string | Buffer;
  length: number;
  keep: 'head' | 'tail';
  max: number;
  /** How many elements go. */
  cut: number;
  /** The first and the last few elements, shortened. */
  head: string[];
  tail: string[];
  bytesNow: number;
  bytesAfter: number;
}

export interface Skipped {
  key: string | Buffer;
  reason: string;
}

/** What a migration did, or would do. Each list holds its first MAX_LISTED items. */
export interface Effects {
  /** How many keys change. */
  changed: number;
  /** Keys that are left as they are, and why. */
  skipped: Skipped[];
  skippedCount: number;
  /** About how much memory a cleanup freed. */
  bytesFreed: number;
  /**
   * Whether this run left nothing for cleanup. A migration sets it if that depends on the keys that it met, and not
   * just on its kind.
   */
  keepsNoCopy?: boolean;
}

/** What each kind of migration adds to its effects. */
export interface Details {
  splits: SplitPlan[];
  lists: ListPlan[];
  /** A line for each key of the other kinds: strings that are chunked, streams that are trimmed, and imports. */
  others: { key: string | Buffer; summary: string }[];
  /** The total size of each part, over all objects. */
  bytesByPart: Record<string, number>;
  /** Memory that the change takes for good, beyond what the lists above show. */
  extraBytes: number;
}

export type EffectsWith<Detail extends keyof Details> = Effects & Pick<Details, Detail>;

const MAX_LISTED = 1000;

export function noEffects(): Effects {
  return { changed: 0, skipped: [], skippedCount: 0, bytesFreed: 0 };
}

/** Adds to a list of a report, unless that is full: a pattern may match millions of keys. */
export function addListed<Item>(list: Item[], item: Item): void {
  if (list.length < MAX_LISTED) list.push(item);
}

export function skip(effects: Effects, skipped: Skipped): void {
  effects.skippedCount++;
  addListed(effects.skipped, skipped);
}

/** Unlinks old copies, and counts them and their memory in `effects`. */
export async function free(connection: Connection, names: Bytes[], effects: Effects): Promise<void> {
  effects.bytesFreed += (await memoryOf(connection, names)) ?? 0;
  const unlinked = await fanOutOver(names, (name) => connection.call('UNLINK', name));
  effects.changed += sum(unlinked.map(Number));
}
