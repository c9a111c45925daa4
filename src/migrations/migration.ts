import { memoryOf } from '../collections/memory-usage';
import type { SplitPlan } from '../move/plan/plan';
import type { Watched } from '../move/rehearsal/direct-calls';
import type { RehearsalOptions } from '../move/rehearsal/rehearse';
import type { RunnerOptions } from '../move/runner/runner';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import type { Progress } from '../protocol/progress-record';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import type { Journal } from './journal';
import type { Maintenance } from './maintenance';

/** What a migration works with. */
export interface MigrationContext {
  readonly connection: Connection;
  /** Short, and the same in every run of this migration. */
  readonly id: string;
  readonly ledgerKey: Bytes;
  readonly journal: Journal;
  /** The applied migrations that come before this one. */
  readonly earlier: readonly Migration[];
  /** A plan changes nothing, so a key that it met twice would count twice. */
  readonly isPlan: boolean;
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
  runnerOptions(key: Bytes): RunnerOptions & RehearsalOptions;
  /** A migration of the folder names this very key. */
  isNamed(key: Bytes): boolean;
  /** Call it before each change that old code could not live with. It throws if there is such code. */
  beforeFence(): Promise<void>;
  /** Tells the user, once, of something that could not be checked. */
  notice(text: string): void;
  /** For progress over the whole migration. */
  onKeyChanged(key: Bytes): void;
}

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
}

/** What each kind of migration adds to its effects. */
export interface Details {
  splits: SplitPlan[];
  lists: ListPlan[];
  /** Strings that are chunked, and families that are imported. */
  others: { key: string | Buffer; summary: string }[];
  /** The total size of each part, over all objects. */
  bytesByPart: Record<string, number>;
  /** Memory that the change takes for good, beyond what the lists above show. */
  extraBytes: number;
}

export type EffectsWith<Detail extends keyof Details> = Effects & Pick<Details, Detail>;

export const MAX_LISTED = 1000;

export function noEffects(): Effects {
  return { changed: 0, skipped: [], skippedCount: 0, bytesFreed: 0 };
}

export function addListed<Item>(list: Item[], item: Item): void {
  if (list.length < MAX_LISTED) list.push(item);
}

export function skip(effects: Effects, skipped: Skipped): void {
  effects.skippedCount++;
  addListed(effects.skipped, skipped);
}

export async function free(
  { connection }: MigrationContext,
  names: Bytes[],
  effects: Effects,
): Promise<void> {
  effects.bytesFreed += (await memoryOf(connection, names)) ?? 0;
  effects.changed += sum((await fanOutOver(names, (name) => connection.call('UNLINK', name))).map(Number));
}

/** Registered, so that a file which loads its own copy of keyshard is still understood. */
export const MIGRATION: unique symbol = Symbol.for('keyshard.migration');

/** The default export of a migration file. Every step is safe to run again after a kill. */
export interface Migration {
  readonly [MIGRATION]: true;
  readonly kind: string;
  readonly summary: string;
  /** @internal What it was given, for noticing an edit outside the file. */
  readonly options: object;
  /** @internal True if cleanup destroys what `down` needs. */
  readonly isFinalAfterCleanup: boolean;
  /** @internal True if it takes memory, and so must wait when memory runs short. */
  readonly needsMemory: boolean;
  /** @internal True if it leaves nothing for cleanup, and so counts as cleaned up once it has run. */
  readonly keepsNoCopy?: boolean;
  /** @internal True if there can be something to clean up at any time. */
  readonly cleanupRepeats?: boolean;
  /** @internal The keys that it takes away from old code, if it does. */
  watched?(connection: Connection): Watched;
  /** @internal Does for later keys what `up` did, and frees what is due. */
  maintain?(context: MigrationContext, maintenance: Maintenance): Promise<void>;
  /** @internal Writes nothing. */
  plan(context: MigrationContext): Promise<Effects>;
  /** @internal */
  up(context: MigrationContext): Promise<Effects>;
  /** @internal */
  down(context: MigrationContext): Promise<Effects>;
  /** @internal Throws if cleanup would lose data. */
  checkCleanup?(context: MigrationContext): Promise<void>;
  /** @internal */
  cleanup(context: MigrationContext): Promise<Effects>;
}

export type MigrationProgress = (progress: Progress, key: string | Buffer) => void;
