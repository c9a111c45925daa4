import type { Command } from '../commands/command';
import { COMMANDS, typeOfCommand } from '../commands/table';
import { memoized } from '../memoized';
import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { type KeyFinder, keyFinder } from '../redis/command-keys';
import {
  BARRIERS,
  BLOCKING_SORTED_SET_POPS,
  FAILS_ON_A_FENCE,
  KNOWN,
  NEEDS_A_STRING,
  NOT_IN_SCRIPTS,
  OF_TRANSACTIONS,
  ON_UNSHARDED_TYPES,
  REPLACES_BY_STRING,
  SORTS,
  STORES_A_RESULT,
  WITHOUT_KEYS,
} from './command-lists';

/** How to learn, in the round trip of a command itself, that its key is a fence, without letting it change that. */
export type Guard =
  /** A fence makes it fail. */
  | 'error'
  /** It would give the fence's text. */
  | 'reply'
  /** It runs inside a script that looks first. */
  | 'script'
  /** It runs inside a transaction that a fence aborts. */
  | 'transaction'
  /** A look goes a round trip ahead of it. */
  | 'look'
  /** A look goes with it. */
  | 'watch';

export interface Traits {
  /** If not, `keys` is a guess that serves only to pick a node. See `UnknownCommands`. */
  readonly isKnown: boolean;
  readonly guard: Guard;
  /** Where its keys are among its arguments. Undefined if it has none. */
  readonly keys: KeyFinder | undefined;
  /** Its entry in the command table. */
  readonly command: Command | undefined;
  readonly type: CollectionType | undefined;
  /** A sharded key answers it as a plain one would. */
  readonly survives: boolean;
  /** An empty sharded key is deleted to make way for it. A blocking pop would then miss its being made again. */
  readonly takesEmptyName: boolean;
  readonly isOfTransactions: boolean;
  /** It may read keys that it does not name, through patterns. */
  readonly isSort: boolean;
  /** It concerns more than its own keys, so it waits for every call before it. */
  readonly isBarrier: boolean;
}

const FIRST = [0];

function guardOf(name: string): Guard {
  if (!KNOWN.has(name)) return 'look';
  if (name === 'GET' || name === 'MGET') return 'reply';
  if (name === 'WATCH') return 'watch';
  if (NOT_IN_SCRIPTS.has(name)) return 'transaction';
  return FAILS_ON_A_FENCE.has(name) && !STORES_A_RESULT.has(name) ? 'error' : 'script';
}

function keysOfCommand(name: string, command: Command | undefined): Traits['keys'] {
  if (WITHOUT_KEYS.has(name)) return undefined;
  if (command && !command.keys) return () => FIRST;
  return keyFinder(name.toLowerCase()) ?? (() => FIRST);
}

export const traitsOf = memoized((name: Keyword): Traits => {
  const command = COMMANDS.get(name);
  return {
    isKnown: KNOWN.has(name),
    command,
    type: typeOfCommand(name),
    survives:
      command !== undefined ||
      ON_UNSHARDED_TYPES.has(name) ||
      NEEDS_A_STRING.has(name) ||
      REPLACES_BY_STRING.has(name) ||
      name === 'MGET' ||
      name === 'MEMORY',
    takesEmptyName: !command && !BLOCKING_SORTED_SET_POPS.has(name) && name !== 'MEMORY',
    isOfTransactions: OF_TRANSACTIONS.has(name),
    isSort: SORTS.has(name),
    guard: guardOf(name),
    keys: keysOfCommand(name, command),
    isBarrier: BARRIERS.has(name),
  };
});

export function allKeysOf({ name, args }: { name: Keyword; args: readonly (string | Buffer)[] }): Bytes[] {
  return (traitsOf(name).keys?.(args) ?? []).filter((at) => at < args.length).map((at) => toBytes(args[at]!));
}
