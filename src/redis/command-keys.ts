import { exists, getKeyIndexes, hasFlag } from '@ioredis/commands';
import type { Bytes } from './bytes';
import { optionAt, sortOptionsIn, type Words } from './command-options';

/** Gives the places of a command's keys among its arguments. Places past the last argument may be among them. */
export type KeyFinder = (args: Words) => readonly number[];

function placesBetween(start: number, end: number): number[] {
  return Array.from({ length: end - start }, (_, offset) => start + offset);
}

/** The patterns of BY and GET are not keys. */
function sortKeys(args: Words): number[] {
  const store = sortOptionsIn(args).findLast(({ name }) => name === 'STORE');
  return store ? [0, store.at + 1] : [0];
}

/** MIGRATE host port key database timeout [AUTH password] [AUTH2 user password] [KEYS key ...] */
function migrateKeys(args: Words): number[] {
  if (args[2]?.length !== 0) return [2];
  for (let at = 5; at < args.length; at++) {
    const option = optionAt(args, at);
    if (option === 'KEYS') return placesBetween(at + 1, args.length);
    if (option === 'AUTH') at += 1;
    if (option === 'AUTH2') at += 2;
  }
  return [2];
}

/**
 * Finds the keys of GEORADIUS or GEORADIUSBYMEMBER. If several STORE options are given, Redis writes only to the last.
 */
function radiusKeys(firstOptionAt: number): KeyFinder {
  return (args) => {
    let keys = [0];
    for (let at = firstOptionAt; at < args.length - 1; at++) {
      const option = optionAt(args, at);
      if (option !== 'STORE' && option !== 'STOREDIST') continue;
      at += 1;
      keys = [0, at];
    }
    return keys;
  };
}

/** The words after STREAMS are the keys, and then an id for each. */
function streamKeys(args: Words): number[] {
  for (let at = 0; at < args.length; at++) {
    const option = optionAt(args, at);
    if (option === 'STREAMS') return placesBetween(at + 1, at + 1 + Math.floor((args.length - at - 1) / 2));
    if (option === 'GROUP') at += 2;
  }
  return [];
}

/**
 * Key finders for the commands that `@ioredis/commands` lacks or misreads. That package overlooks an option that is
 * given as a Buffer, and mistakes a value for an option if it is spelt like one.
 */
const OWN_FINDERS = new Map<string, KeyFinder>([
  ['delifeq', () => [0]],
  ['georadius', radiusKeys(5)],
  ['georadiusbymember', radiusKeys(4)],
  ['migrate', migrateKeys],
  ['sort', sortKeys],
  ['sort_ro', sortKeys],
  ['xread', streamKeys],
  ['xreadgroup', streamKeys],
]);

/** The key finder of a command, whose name must be in lower case. Undefined if nothing is known of the command. */
export function keyFinder(command: string): KeyFinder | undefined {
  const own = OWN_FINDERS.get(command);
  if (own || !exists(command)) return own;
  // What the package lists as the keys of a pub/sub command are channels.
  if (hasFlag(command, 'pubsub')) return () => [];
  const mayCountKeys = hasFlag(command, 'movablekeys');
  return (args) => {
    // The package lists as many places as a command's count of keys says, even billions, so the count is capped.
    const capped = mayCountKeys
      ? args.map((arg, at) => (at < 2 && Number(arg) > args.length ? args.length : arg))
      : args;
    try {
      return getKeyIndexes(command, capped as (string | Buffer)[]);
    } catch {
      return [];
    }
  };
}

/** The keys that a logged command names. Nothing else of it may reach a report: the rest are values. */
export function keysOf([name = '', ...args]: string[]): Bytes[] {
  const places = keyFinder(name.toLowerCase())?.(args) ?? [];
  return places.flatMap((at) => (args[at] as Bytes | undefined) ?? []);
}

/** Whether a command reads or writes. Undefined for a script, which may do either, and for an unknown command. */
export function effectOf(name: string): 'reads' | 'writes' | undefined {
  const command = name.toLowerCase();
  if (command === 'delifeq') return 'writes';
  if (!exists(command)) return undefined;
  if (hasFlag(command, 'write')) return 'writes';
  return hasFlag(command, 'readonly') ? 'reads' : undefined;
}
