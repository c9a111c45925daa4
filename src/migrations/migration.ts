import type { Watched } from '../move/rehearsal/direct-calls';
import type { RehearsalOptions } from '../move/rehearsal/rehearse';
import type { RunnerOptions } from '../move/runner/runner';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import type { Effects } from './effects';
import type { Journal } from './journal';
import type { Maintenance } from './maintenance';

/** What a migration works with. */
export interface MigrationContext {
  readonly connection: Connection;
  /** A short id for the names of the migration's own Redis keys. It is the same in every run of this migration. */
  readonly id: string;
  readonly ledgerKey: Bytes;
  readonly journal: Journal;
  /** The applied migrations that come before this one. */
  readonly earlier: readonly Migration[];
  /**
   * True when only a plan is being made. A walk must then give each key only once: a plan changes nothing, so a key
   * that came twice would be counted twice.
   */
  readonly isPlan: boolean;
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
  /** The options for moving one key as a part of this migration. */
  runnerOptions(key: Bytes): RunnerOptions & RehearsalOptions;
  /** Whether some migration in the folder names this very key. */
  isNamed(key: Bytes): boolean;
  /**
   * Call it before each change that would break code which does not use keyshard. The first call runs the rehearsal,
   * and every call throws if that saw such code.
   */
  beforeFence(): Promise<void>;
  /** Tells the user, once, of something that could not be checked. */
  notice(text: string): void;
  /** Counts a changed key towards the progress of the whole migration. */
  onKeyChanged(key: Bytes): void;
}

/** Marks a migration. It is in the global registry of symbols, so that a file which loads its own copy of keyshard is still understood. */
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
