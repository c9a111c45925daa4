import { invalidArgument } from '../arguments';
import { globToRegExp, KeyPattern, literalStart } from '../layout/key-pattern';
import { parseCompanion } from '../layout/names';
import type { Watched } from '../move/rehearsal/direct-calls';
import { type Bytes, nameToBytes, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { escapeGlob, KeyspaceWalk } from '../redis/keyspace';
import { printable } from '../redis/quoting';
import type { Migration, MigrationContext } from './migration';
import { refuseIfNearKey, refuseIfPrefixed } from './near-key';

export interface InDatabase {
  /** The number of the database that the migration is for. It refuses to run against any other. */
  database?: number;
}

/** One key, or a SCAN pattern. */
export type Selection = InDatabase &
  ({ key: string | Buffer; match?: never } | { match: string | Buffer; key?: never });

export const SELECTION_OPTIONS = ['key', 'match', 'database'];

export function checkName(option: string, name: unknown): Bytes {
  const bytes = nameToBytes(option, name);
  if (bytes === '') throw invalidArgument(`${option} is empty; fill it in.`);
  return bytes;
}

/** The key that a migration names in full, if it names one. */
export function namedKeyOf(migration: Migration): string | Buffer | undefined {
  return (migration.options as { key?: string | Buffer }).key;
}

/** Throws unless exactly one of `key` and `match` is given. Returns the selection as text, for a summary. */
export function checkSelection({ key, match }: Selection): string {
  if ((key === undefined) === (match === undefined)) throw invalidArgument('Give either key or match.');
  return key === undefined
    ? `keys matching ${printable(checkName('match', match))}`
    : printable(checkName('key', key));
}

/** The glob for full key names: with the client's keyPrefix in front. */
function withPrefix(connection: Connection, glob: Bytes): Bytes {
  return (escapeGlob(connection.prefix) + glob) as Bytes;
}

/** Pages of full key names, paced, and without keyshard's own keys. A name may come again in a later page. */
export async function* matching(context: MigrationContext, glob: Bytes): AsyncGenerator<Bytes[]> {
  for await (const page of paced(context, withPrefix(context.connection, glob))) {
    yield page.filter((name) => name !== context.ledgerKey && !parseCompanion(name));
  }
}

/** Pages of keyshard's own keys for the user keys that match, whether or not those still exist. */
export async function* companionsMatching(
  context: MigrationContext,
  glob: Bytes,
): AsyncGenerator<{ key: Bytes; suffix: string }[]> {
  const pattern = new KeyPattern(withPrefix(context.connection, glob));
  for await (const page of paced(context, pattern.coarse)) {
    yield page.filter((name) => pattern.matches(name)).flatMap((name) => parseCompanion(name) ?? []);
  }
}

/**
 * Pages of the names that match, at the migration's pace. It does not wait while a server is full: a scan takes no
 * memory, and the work on the keys that it finds may free some.
 */
async function* paced(
  { connection, pacer, checkpoint, isPlan }: MigrationContext,
  match: Bytes,
): AsyncGenerator<Bytes[]> {
  for await (const page of new KeyspaceWalk(connection, { match, onlyOnce: isPlan }).pages()) {
    await pacer.untilDue(0, checkpoint, 'none');
    yield [...new Set(page)];
  }
}

/**
 * Pages of the selected keys' full names. If nothing is selected but a key with nearly that name exists, it throws,
 * since that is probably a mistake. `refusesNearKeys: false` turns the check off.
 */
export async function* selected(
  context: MigrationContext,
  { key, match }: Selection,
  { refusesNearKeys = true } = {},
): AsyncGenerator<Bytes[]> {
  if (match !== undefined) {
    let found = 0;
    for await (const names of matching(context, toBytes(match))) {
      found += names.length;
      yield names;
    }
    if (found === 0 && refusesNearKeys) await refuseIfPrefixed(context, toBytes(match));
    return;
  }
  const name = context.connection.fullKey(key);
  if (refusesNearKeys) await refuseIfNearKey(context, name);
  yield [name];
}

/** How the names of the selected keys begin. */
export function startOfSelection({ key, match }: Selection): Bytes {
  return match === undefined ? toBytes(key) : literalStart(toBytes(match));
}

export function matcherOf(
  connection: Connection,
  { key, match }: Selection,
): Pick<Watched, 'key' | 'matches'> {
  if (match === undefined) {
    const name = connection.fullKey(key);
    return { key: name, matches: (other) => other === name };
  }
  const pattern = globToRegExp(withPrefix(connection, toBytes(match)));
  return { matches: (name) => pattern.test(name) && !parseCompanion(name) };
}

/**
 * Pages of the selected keys' names, including keys that are gone but have left a manifest behind. One walk of the
 * keyspace finds both.
 */
export async function* selectedOrLeft(
  context: MigrationContext,
  { key, match }: Selection,
): AsyncGenerator<Bytes[]> {
  const { connection } = context;
  if (match === undefined) {
    yield [connection.fullKey(key)];
    return;
  }
  const pattern = new KeyPattern(withPrefix(connection, toBytes(match)));
  const keyToVisit = async (name: Bytes): Promise<Bytes[]> => {
    const companion = parseCompanion(name);
    if (!companion) return name === context.ledgerKey ? [] : [name];
    const isManifestOfGoneKey =
      companion.suffix === 'manifest' && Number(await connection.call('EXISTS', companion.key)) === 0;
    return isManifestOfGoneKey ? [companion.key] : [];
  };
  for await (const page of paced(context, pattern.coarse)) {
    const names = page.filter((name) => pattern.matches(name));
    const keys = await fanOutOver(names, keyToVisit);
    yield keys.flat();
  }
}
