import { type CollectionType, HASH, SET, SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Call, Caller, Command } from './command';
import { COPY } from './copy';
import { HASH_COMMANDS } from './hash';
import { KEY_COMMANDS } from './keys';
import { wrongArity } from './parsing';
import { SET_COMMANDS } from './set';
import { SORT_COMMANDS } from './sort';
import { SORTED_SET_COMMANDS } from './sorted-set';

/** Every command that works on a sharded key. */
export const COMMANDS: ReadonlyMap<string, Command> = new Map(
  Object.entries({
    ...HASH_COMMANDS,
    ...SET_COMMANDS,
    ...SORTED_SET_COMMANDS,
    ...KEY_COMMANDS,
    ...SORT_COMMANDS,
    COPY,
  }),
);

const ONLY_THE_FIRST = [0];

/** The type of key that a command of the table works on. Undefined for one, such as DEL, that takes any type. */
export function typeOfCommand(name: Keyword): CollectionType | undefined {
  if (name in HASH_COMMANDS) return HASH;
  if (name in SET_COMMANDS) return SET;
  if (name in SORTED_SET_COMMANDS) return SORTED_SET;
  return undefined;
}

/** Where the keys are among a command's arguments. */
export function keyIndexes(command: Command, args: readonly Bytes[]): readonly number[] {
  return command.keys?.(args) ?? ONLY_THE_FIRST;
}

/** Whether `args` are as many as the command takes. */
export function hasArity({ arity }: Command, args: readonly unknown[]): boolean {
  const countWithName = args.length + 1;
  return arity > 0 ? countWithName === arity : countWithName >= -arity;
}

/** Checks a call's arguments. It sends nothing. */
export function prepare(caller: Caller, name: Keyword, args: Bytes[], command = COMMANDS.get(name)!): Call {
  if (!hasArity(command, args)) wrongArity(name);
  return command.prepare(args, caller, name);
}
