import { memoized } from '../memoized';
import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { effectOf, type KeyFinder, keyFinder } from '../redis/command-keys';
import { optionAt, type Words } from '../redis/command-options';
import type { CommandWords } from '../redis/transport';
import type { Command } from './command';
import {
  AWAITS_WRITES,
  BLOCKS_ONLY_IF_TOLD,
  CHANGES_THE_CONNECTION,
  DELETIONS,
  DESCRIBES_A_KEY,
  EVALS,
  EXPIRIES,
  FAILS_ON_A_FENCE,
  KNOWN,
  LISTS_KEYS,
  LOSES_LAYOUTS,
  MAY_BLOCK,
  NEEDS_A_STRING,
  NOT_IN_SCRIPTS,
  ON_UNSHARDED_TYPES,
  READS_LIFE,
  REPLACES_BY_STRING,
  REPLACES_OUTRIGHT,
  SORTS,
  STORES_A_RESULT,
  WITHOUT_KEYS,
} from './command-lists';
import { COMMANDS, typeOfCommand } from './table';

/**
 * How keyshard learns that a key which it took to be plain is a fence, without letting a command change the fence. A
 * *look* is a separate read that asks whether the keys are fences.
 */
export type Guard =
  /** A fence makes it fail. */
  | 'error'
  /** Its reply is the fence's text. */
  | 'reply'
  /** It runs inside a script that looks first. */
  | 'script'
  /** It runs inside a transaction that a fence aborts. */
  | 'transaction'
  /** A look goes a round trip ahead of it. */
  | 'look'
  /** A look goes beside it, and it is undone if that finds a fence. Only for WATCH. */
  | 'watch';

/** What a command has to keep its order with, besides the calls on its own keys. */
export type Reach =
  | 'keys'
  /** It lists keys, and so concerns all of them. */
  | 'all keys'
  /** It may block its connection, which earlier calls could still need. */
  | 'blocks'
  /** It blocks its connection until the earlier writes are durable, which is usually brief. */
  | 'earlier writes'
  /** It changes the connection or the whole database, so later calls wait for it too. */
  | 'connection';

/** What a command does to a fence, if that is harmless. Such a command may be sent with no guard. */
export type EffectOnFence = 'reads' | 'sets a TTL' | 'replaces' | 'deletes';

/** The facts about a command, by its name. */
export interface Traits {
  /**
   * The command is in keyshard's lists. If not, `keys` is a guess that serves only to pick a node. See
   * `UnknownCommands`.
   */
  readonly isKnown: boolean;
  /** Where its keys are among its arguments. Undefined if it has none. */
  readonly keys: KeyFinder | undefined;
  readonly writes: boolean;
  /** The command's usual reach. `reachOf` gives that of one call, which may depend on its options. */
  readonly reach: Reach;
  readonly guard: Guard;
  readonly onFence: EffectOnFence | undefined;
  /** Its entry in the command table. */
  readonly command: Command | undefined;
  readonly type: CollectionType | undefined;
  /** It will still work after a split: a sharded key answers it as a plain one would. */
  readonly survives: boolean;
  /** If the command meets a sharded key that is empty, that key is deleted first, so that the command finds no key. */
  readonly takesEmptyName: boolean;
  /** What it does to the connection's WATCHes. */
  readonly watches: 'begins' | 'ends' | undefined;
  /** keyshard has to see it even if it names no key in scope. */
  readonly isAlwaysTaken: boolean;
  /** It may read keys that it does not name, through patterns. */
  readonly isSort: boolean;
  /** It is EVAL or one of its relatives, or SCRIPT. */
  readonly concernsScripts: boolean;
}

const FIRST = [0];

function guardOf(name: string): Guard {
  if (!KNOWN.has(name)) return 'look';
  if (name === 'GET' || name === 'MGET') return 'reply';
  if (name === 'WATCH') return 'watch';
  if (NOT_IN_SCRIPTS.has(name)) return 'transaction';
  return FAILS_ON_A_FENCE.has(name) && !STORES_A_RESULT.has(name) ? 'error' : 'script';
}

function effectOnFence(name: string): EffectOnFence | undefined {
  if (READS_LIFE.has(name)) return 'reads';
  if (EXPIRIES.has(name) || name === 'PERSIST') return 'sets a TTL';
  if (REPLACES_OUTRIGHT.has(name)) return 'replaces';
  return DELETIONS.has(name) ? 'deletes' : undefined;
}

function usualReachOf(name: string): Reach {
  if (CHANGES_THE_CONNECTION.has(name) || LOSES_LAYOUTS.has(name)) return 'connection';
  if (AWAITS_WRITES.has(name)) return 'earlier writes';
  if (MAY_BLOCK.has(name)) return 'blocks';
  return LISTS_KEYS.has(name) ? 'all keys' : 'keys';
}

function effectOnWatches(name: string): Traits['watches'] {
  if (name === 'WATCH') return 'begins';
  return name === 'UNWATCH' || name === 'RESET' ? 'ends' : undefined;
}

function keyFinderOf(name: string, command: Command | undefined): KeyFinder | undefined {
  if (WITHOUT_KEYS.has(name)) return undefined;
  if (command && !command.keys) return () => FIRST;
  return keyFinder(name.toLowerCase()) ?? (() => FIRST);
}

function survives(name: string): boolean {
  const lists = [COMMANDS, ON_UNSHARDED_TYPES, NEEDS_A_STRING, REPLACES_BY_STRING];
  return lists.some((list) => list.has(name)) || name === 'MGET' || name === 'MEMORY';
}

export const traitsOf = memoized((name: Keyword): Traits => {
  const command = COMMANDS.get(name);
  const watches = effectOnWatches(name);
  return {
    isKnown: KNOWN.has(name),
    keys: keyFinderOf(name, command),
    writes: command ? command.effect !== 'read' : effectOf(name) !== 'reads' && !DESCRIBES_A_KEY.has(name),
    reach: usualReachOf(name),
    guard: guardOf(name),
    onFence: effectOnFence(name),
    command,
    type: typeOfCommand(name),
    survives: survives(name),
    takesEmptyName: !command && name !== 'MEMORY',
    watches,
    isAlwaysTaken: name === 'MULTI' || watches !== undefined || LISTS_KEYS.has(name),
    isSort: SORTS.has(name),
    concernsScripts: EVALS.has(name) || name === 'SCRIPT',
  };
});

export function reachOf({ name, args }: CommandWords, { reach }: Traits): Reach {
  if (reach !== 'blocks' || !BLOCKS_ONLY_IF_TOLD.has(name)) return reach;
  return args.some((_, at) => optionAt(args, at) === 'BLOCK') ? reach : 'keys';
}

/** The arguments that `finder` says are keys. */
export function keysAmong(args: Words, finder: KeyFinder | undefined): Bytes[] {
  const keys: Bytes[] = [];
  for (const at of finder?.(args) ?? []) if (at < args.length) keys.push(toBytes(args[at]!));
  return keys;
}

export function allKeysOf({ name, args }: CommandWords): Bytes[] {
  return keysAmong(args, traitsOf(name).keys);
}
