import { KNOWN, LOSES_LAYOUTS, RENAMES, SCANS_A_KEY, WITHOUT_KEYS } from '../../commands/command-lists';
import { isWord } from '../../commands/parsing';
import { traitsOf } from '../../commands/traits';
import type { Rename } from '../../collections/arrivals';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { quoted } from '../../redis/quoting';
import { keywordOf } from '../../redis/spelling';
import { ON_OTHER_TYPES } from './dispatch';
import type { Operand, Reading } from './reading';

// What one call of a script needs in order to run on sharded keys, or why it cannot.

/** A script's KEYS and ARGV. */
export interface Lists {
  readonly KEYS: readonly Bytes[];
  readonly ARGV: readonly Bytes[];
}

export interface Needs {
  /** The renames that it may make. */
  readonly renames: readonly Rename[];
  readonly scans: boolean;
}

/** Why a script cannot run, as the words that follow "and a script", and what to do instead. */
export interface Obstacle {
  readonly why: string;
  readonly remedy?: string;
}

/** Which of a script's keys are sharded, and which may be. */
export interface Keys {
  isSharded(key: Bytes): boolean;
  isInScope(key: Bytes): boolean;
}

/** One argument of a call in a script: its text where that is known, and otherwise as in `Operand`. */
type Word = { readonly text: Bytes } | 'built' | 'unknown';

export const NO_NEEDS: Needs = { renames: [], scans: false };

function wordsOf(operand: Operand, lists: Lists): Word[] {
  if (typeof operand === 'string' || 'text' in operand) return [operand];
  if ('allOf' in operand) return lists[operand.allOf].slice(operand.index - 1).map((text) => ({ text }));
  return [{ text: lists[operand.from][operand.index - 1] ?? NO_BYTES }];
}

function textOf(word: Word | undefined): Bytes {
  return typeof word === 'object' ? word.text : NO_BYTES;
}

/**
 * Whether a script may call this command on any key, with nothing made ready. Any other command is *delicate*: it
 * needs preparation, or may be unable to run on a sharded key.
 */
function isOrdinary(name: string): boolean {
  const isDelicate = RENAMES.has(name) || SCANS_A_KEY.has(name) || LOSES_LAYOUTS.has(name) || name === 'COPY';
  return (
    !isDelicate &&
    (traitsOf(keywordOf(name)).command !== undefined || ON_OTHER_TYPES.has(name) || WITHOUT_KEYS.has(name))
  );
}

function mayBeDelicate([name]: readonly Operand[]): boolean {
  return typeof name === 'object' && !('text' in name && isOrdinary(name.text.toUpperCase()));
}

const delicateCalls = new WeakMap<Reading, (readonly Operand[])[]>();

/**
 * The calls that may be delicate. If the script calls a command whose name cannot be read from the text, each string
 * that names a command counts as a call of it on any keys.
 */
function delicateCallsIn(reading: Reading): (readonly Operand[])[] {
  if (!delicateCalls.has(reading)) {
    const named = new Set(
      reading.calls.flatMap(([name]) => (typeof name === 'object' && 'text' in name ? name.text : [])),
    );
    const others = reading.strings?.filter((text) => KNOWN.has(text.toUpperCase()) && !named.has(text)) ?? [];
    const guessed = others.map((text): Operand[] => [{ text }, 'unknown', 'unknown']);
    delicateCalls.set(reading, [...reading.calls, ...guessed].filter(mayBeDelicate));
  }
  return delicateCalls.get(reading)!;
}

/** The declared keys that an argument may be. */
function keysBehind(word: Word | undefined, { KEYS }: Lists): readonly Bytes[] {
  return word === 'unknown' ? KEYS : KEYS.filter((key) => typeof word === 'object' && key === word.text);
}

function obstacleTo(name: string, args: Word[], lists: Lists, keys: Keys): Obstacle | undefined {
  if (LOSES_LAYOUTS.has(name)) return { why: `that calls ${name} cannot run on it` };
  const { keys: findKeys, command } = traitsOf(keywordOf(name));
  const texts = args.map(textOf);
  const named = (findKeys?.(texts) ?? []).flatMap((at) => keysBehind(args[at], lists));
  if (!named.some((key) => keys.isSharded(key))) return undefined;
  if (!command) return { why: `cannot call ${name} on it`, remedy: 'Leave that call out' };
  const copiesElsewhere = name === 'COPY' && texts.slice(2).some((text) => isWord(text, 'DB'));
  return copiesElsewhere
    ? { why: 'cannot COPY it with DB', remedy: 'Copy it outside the script' }
    : undefined;
}

/**
 * The script's renames that may move a sharded key. It gives an obstacle instead if one of them could lead to a name
 * that is undeclared or out of scope.
 */
function renamesAmong(calls: Word[][], lists: Lists, keys: Keys): Rename[] | Obstacle {
  const renames: Rename[] = [];
  const carriers = new Set(lists.KEYS.filter((key) => keys.isSharded(key)));
  // The loop also meets the keys that are added to the set during it.
  for (const from of carriers) {
    for (const [source, destination] of calls) {
      if (destination === undefined || !keysBehind(source, lists).includes(from)) continue;
      const names = keysBehind(destination, lists);
      if (names.length === 0) {
        return {
          why: 'cannot rename it to a name that it does not declare',
          remedy: 'Pass that name among its KEYS',
        };
      }
      const outside = names.find((name) => !keys.isInScope(name));
      if (outside !== undefined) {
        const why = `may give it the name ${quoted(outside)}, which is not among the keys that may be sharded`;
        return { why, remedy: 'Add a pattern for that name to `keys`' };
      }
      for (const to of names) {
        renames.push([from, to]);
        carriers.add(to);
      }
    }
  }
  return renames;
}

export function needsOf(reading: Reading | undefined, lists: Lists, keys: Keys): Needs | Obstacle {
  if (!reading) return NO_NEEDS;
  if (reading.backDoor !== undefined) return { why: `that uses ${reading.backDoor} cannot run on it` };
  const delicate = delicateCallsIn(reading);
  if (delicate.length === 0) return NO_NEEDS;

  const renaming: Word[][] = [];
  let scans = false;
  for (const operands of delicate) {
    const [first, ...args] = operands.flatMap((operand) => wordsOf(operand, lists));
    const name = textOf(first).toUpperCase();
    const obstacle = isOrdinary(name) ? undefined : obstacleTo(name, args, lists, keys);
    const isGuess = !reading.calls.includes(operands);
    if (obstacle && isGuess) {
      return {
        why: `may call ${name}, going by a string in its text`,
        remedy: 'Give `redis.call` the name of each command as a literal, or pass that string in ARGV',
      };
    }
    if (obstacle) return obstacle;
    if (RENAMES.has(name)) {
      renaming.push(args.length === 1 && args[0] === 'unknown' ? [args[0], args[0]] : args);
    }
    scans ||= SCANS_A_KEY.has(name);
  }
  const renames = renamesAmong(renaming, lists, keys);
  return 'why' in renames ? renames : { renames, scans };
}
