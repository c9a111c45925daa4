import { SORTS } from '../../commands/command-lists';
import { type Traits, traitsOf } from '../../commands/traits';
import { SOME_ID } from '../../layout/likeness';
import { type Bytes, NO_BYTES, toBytes } from '../../redis/bytes';
import { sortPatternsIn, type Words } from '../../redis/command-options';
import { keywordOf } from '../../redis/spelling';
import type { Scope } from '../scope';
import type { Operand, Reading } from './reading';

// A script can use a sharded key only if the key is among its KEYS. This file finds the keys that a script uses
// without declaring them, as far as its text and arguments show: a name in the text or in ARGV, or a name that is
// joined from those and an id.

/** Where the KEYS of an EVAL begin among its arguments. */
const KEYS_START = 2;

/** The pieces that a key's name is joined from. */
type Recipe = readonly Operand[];

/**
 * Whether a command would break if its undeclared key were split. Commands of other types would not, nor would those
 * on a key's existence or TTL, since a fence answers them much as the key did.
 */
function failsOnFence({ isKnown, command, onFence, survives }: Traits): boolean {
  return command ? onFence === undefined : isKnown && !survives;
}

function literalIn(pieces: Recipe | undefined): Bytes {
  const [only] = pieces?.length === 1 ? pieces : [];
  return typeof only === 'object' && 'text' in only ? only.text : NO_BYTES;
}

/** The hashes that a SORT with these arguments reads through its patterns, each with an id for its star. */
export function hashesBehindPatterns(args: readonly Bytes[]): Bytes[] {
  const patterns = sortPatternsIn(args).filter(
    ({ reads, start, end }) => reads === 'hash' && start + end !== '',
  );
  return patterns.map(({ start, end }) => (start + SOME_ID + end) as Bytes);
}

function recipesIn([first, ...args]: readonly Recipe[]): Recipe[] {
  const name = keywordOf(literalIn(first));
  const traits = traitsOf(name);
  if (!failsOnFence(traits)) return [];
  const texts = args.map(literalIn);
  const named = (traits.keys?.(texts) ?? []).map((at) => args[at] ?? []);
  const behindPatterns = SORTS.has(name) ? hashesBehindPatterns(texts) : [];
  return [...named, ...behindPatterns.map((text) => [{ text }])];
}

function isDeclared(piece: Operand | undefined): boolean {
  return typeof piece === 'object' && 'from' in piece && piece.from === 'KEYS';
}

/**
 * Whether a recipe says enough about a name. It does not if the start is unknown, or if it is a declared key, alone
 * or followed by something unknown.
 */
function isTelling([first, second]: Recipe): boolean {
  return typeof first === 'object' && (!isDeclared(first) || typeof second === 'object');
}

const recipesByReading = new WeakMap<Reading, Recipe[]>();

/**
 * The recipes of the keys that a script may use undeclared. They are worked out once for each script, and most have
 * none.
 */
function recipesOf(reading: Reading): Recipe[] {
  let recipes = recipesByReading.get(reading);
  if (!recipes) {
    const all = reading.callsInPieces.flatMap(recipesIn).filter(isTelling);
    recipes = [...new Map(all.map((recipe) => [JSON.stringify(recipe), recipe])).values()];
    recipesByReading.set(reading, recipes);
  }
  return recipes;
}

/** Where the ARGV of an EVAL begin among its arguments. */
function argvStartIn(args: Words): number {
  return KEYS_START + Number(String(args[1]));
}

/** A piece that is known only once the script runs is taken for an id. */
function textOf(piece: Operand, args: Words): Bytes {
  if (typeof piece === 'string') return SOME_ID;
  if ('text' in piece) return piece.text;
  const list = 'from' in piece ? piece.from : piece.allOf;
  const start = list === 'KEYS' ? KEYS_START : argvStartIn(args);
  return toBytes(args[start + piece.index - 1] ?? '');
}

/** The keys in `scope` that a script uses without declaring them. `args` are those of its EVAL. */
export function undeclaredKeysOf(reading: Reading, args: Words, scope: Scope): Bytes[] {
  const found: Bytes[] = [];
  for (const recipe of recipesOf(reading)) {
    // This runs for each call of each script, and the first piece rules out most names.
    if (!scope.mayHaveKeyThatStarts(textOf(recipe[0]!, args))) continue;
    const name = recipe.map((piece) => textOf(piece, args)).join('') as Bytes;
    if (!scope.includes(name)) continue;
    const declared = args.slice(KEYS_START, argvStartIn(args));
    if (!declared.some((key) => toBytes(key) === name)) found.push(name);
  }
  return found;
}
