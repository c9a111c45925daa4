import { KeyshardError } from '../errors';
import { globToRegExp } from '../layout/key-pattern';
import { parseCompanion } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import { escapeGlob, KeyspaceWalk } from '../redis/keyspace';
import { quoted } from '../redis/quoting';
import type { MigrationContext } from './migration';

// A migration whose key does not exist would succeed and change nothing. In an empty environment that is right. But if
// a key with nearly the same name exists, the cause is probably a typo or a missing prefix, and these checks refuse the
// migration.

const MAX_KEYS_SEARCHED = 2_000_000;
/** Shorter names are not checked for typos, since two of them often differ by one letter on purpose. */
const SHORTEST_WITH_TYPOS = 5;
const SEPARATORS = /[:/_.|}-]/g;

/** What is left of two names without the start and the end that they share. */
function differingParts(name: string, other: string): [string, string] {
  const shortest = Math.min(name.length, other.length);
  let start = 0;
  while (start < shortest && name[start] === other[start]) start++;
  let end = 0;
  while (start + end < shortest && name.at(-1 - end) === other.at(-1 - end)) end++;
  return [name.slice(start, name.length - end), other.slice(start, other.length - end)];
}

/**
 * Whether `other` is `name` with one character added, removed or changed, or with two neighbours swapped. A difference
 * in digits alone does not count: the next day's key is no typo.
 */
function isTypo(name: string, other: string): boolean {
  if (name.length < SHORTEST_WITH_TYPOS || Math.abs(name.length - other.length) > 1) return false;
  const [own, theirs] = differingParts(name, other);
  const isSwap = own.length === 2 && theirs === own[1]! + own[0]!;
  const isOneCharacter = Math.max(own.length, theirs.length) === 1;
  return (isSwap || isOneCharacter) && /\D/.test(own + theirs);
}

/** Whether `name` is `rest` behind a prefix that ends in neither a letter nor a digit, such as `app:`. */
function isPrefixedFormOf(name: string, rest: string): boolean {
  if (name.length <= rest.length || !name.endsWith(rest)) return false;
  const endOfPrefix = name[name.length - rest.length - 1]!;
  return /[^a-zA-Z\d]/.test(endOfPrefix);
}

/** A name without the differences of case and of separators. */
function loosely(name: string): string {
  return name.toLowerCase().replace(SEPARATORS, ':');
}

function remedyFor(key: Bytes, near: Bytes): string {
  if (isPrefixedFormOf(near, key)) {
    const prefix = near.slice(0, -key.length) as Bytes;
    return `If its client has a keyPrefix, pass --key-prefix ${quoted(prefix)}.`;
  }
  return isPrefixedFormOf(key, near)
    ? 'Name the key without the keyPrefix that its client adds.'
    : 'Correct the name.';
}

/** Throws if `key` does not exist, and a key of nearly that name does. */
export async function refuseIfNearKey(context: MigrationContext, key: Bytes): Promise<void> {
  const { connection } = context;
  const exists = async (name: Bytes): Promise<boolean> => Number(await connection.call('EXISTS', name)) === 1;
  if ((await exists(key)) || (await context.journal.get(key))) return;
  const refuse = (near: Bytes): void => {
    // A key that another migration names is known to be a different one.
    if (context.isNamed(near)) return;
    throw new KeyshardError(
      'KEY_NOT_FOUND',
      `${quoted(key)} does not exist, but ${quoted(near)} does. ${remedyFor(key, near)} If both are meant, write to ${quoted(key)} first.`,
    );
  };

  const withoutPrefix = key.slice(connection.prefix.length) as Bytes;
  if (withoutPrefix !== key && (await exists(withoutPrefix))) refuse(withoutPrefix);

  const looseKey = loosely(key);
  const isNear = (name: Bytes): boolean =>
    isPrefixedFormOf(name, key) ||
    isTypo(key, name) ||
    (name.length === key.length && loosely(name) === looseKey);
  await search(context, (names) => {
    for (const name of names) {
      if (name !== key && isNear(name)) refuse(name);
    }
  });
}

/**
 * Call it when a pattern matches no key. Throws if some key would match once a prefix such as `app:` was taken off its
 * name.
 */
export async function refuseIfPrefixed(context: MigrationContext, glob: Bytes): Promise<void> {
  const full = (escapeGlob(context.connection.prefix) + glob) as Bytes;
  const startsWithWildcard = /^[*?[]/.test(full);
  if (startsWithWildcard) return;
  const pattern = globToRegExp(`*[^a-zA-Z0-9]${full}` as Bytes);
  await search(context, (names) => {
    const near = names.find((name) => pattern.test(name) && !context.isNamed(name));
    if (near === undefined) return;
    throw new KeyshardError(
      'KEY_NOT_FOUND',
      `No key matches ${quoted(full)}, but with a prefix ${quoted(near)} does. If its client has a keyPrefix, pass --key-prefix. If both are meant, write to a key that matches first.`,
    );
  });
}

/** Shows `visit` the names of the application's keys, a page at a time, up to a limit. */
async function search(
  { connection, pacer, checkpoint, ledgerKey }: MigrationContext,
  visit: (names: Bytes[]) => void,
): Promise<void> {
  let searched = 0;
  for await (const page of new KeyspaceWalk(connection, {}).pages()) {
    await pacer.untilDue(0, checkpoint, 'none');
    visit(page.filter((name) => name !== ledgerKey && !parseCompanion(name)));
    searched += page.length;
    if (searched > MAX_KEYS_SEARCHED) return;
  }
}
