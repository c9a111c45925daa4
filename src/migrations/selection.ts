import { invalidArgument } from '../arguments';
import { globToRegExp, KeyPattern, literalStart } from '../layout/key-pattern';
import { parseCompanion } from '../layout/names';
import type { Watched } from '../move/rehearsal/direct-calls';
import { type Bytes, nameToBytes, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { escapeGlob, KeyspaceWalk } from '../redis/keyspace';
import { printable } from '../redis/quoting';
import type { MigrationContext } from './migration';
import { refuseIfNearKey, refuseIfPrefixed } from './near-key';

export interface InDatabase {
  /** Refuse to run against any other. */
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

/** Resolves to the selection as text. */
export function checkSelection({ key, match }: Selection): string {
  if ((key === undefined) === (match === undefined)) throw invalidArgument('Give either key or match.');
  return key === undefined
    ? `keys matching ${printable(checkName('match', match))}`
    : printable(checkName('key', key));
}

/** Pages of full key names, paced, and without keyshard's own keys. A name may come again in a later page. */
export async function* matching(context: MigrationContext, glob: Bytes): AsyncGenerator<Bytes[]> {
  for await (const page of paced(context, (escapeGlob(context.connection.prefix) + glob) as Bytes)) {
    yield page.filter((name) => name !== context.ledgerKey && !parseCompanion(name));
  }
}

/** Pages of keyshard's own keys for the user keys that match, whether or not those still exist. */
export async function* companionsMatching(
  context: MigrationContext,
  glob: Bytes,
): AsyncGenerator<{ key: Bytes; suffix: string }[]> {
  const pattern = new KeyPattern((escapeGlob(context.connection.prefix) + glob) as Bytes);
  for await (const page of paced(context, pattern.coarse)) {
    yield page.filter((name) => pattern.matches(name)).flatMap((name) => parseCompanion(name) ?? []);
  }
}

async function* paced(
  { connection, pacer, checkpoint, isPlan }: MigrationContext,
  match: Bytes,
): AsyncGenerator<Bytes[]> {
  for await (const page of new KeyspaceWalk(connection, { match, onlyOnce: isPlan }).pages()) {
    await pacer.turn(0, checkpoint);
    yield [...new Set(page)];
  }
}

export async function* selected(
  context: MigrationContext,
  { key, match }: Selection,
  mindsNearKeys = true,
): AsyncGenerator<Bytes[]> {
  if (match !== undefined) {
    let found = 0;
    for await (const names of matching(context, toBytes(match))) {
      found += names.length;
      yield names;
    }
    if (found === 0 && mindsNearKeys) await refuseIfPrefixed(context, toBytes(match));
    return;
  }
  const name = context.connection.fullKey(key);
  if (mindsNearKeys) await refuseIfNearKey(context, name);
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
  const pattern = globToRegExp((escapeGlob(connection.prefix) + toBytes(match)) as Bytes);
  return { matches: (name) => pattern.test(name) && !parseCompanion(name) };
}

/** Pages of the selected keys, and of those that are gone and have left a manifest. It takes one walk. */
export async function* selectedOrLeft(
  context: MigrationContext,
  { key, match }: Selection,
): AsyncGenerator<Bytes[]> {
  const { connection } = context;
  if (match === undefined) {
    yield [connection.fullKey(key)];
    return;
  }
  const pattern = new KeyPattern((escapeGlob(connection.prefix) + toBytes(match)) as Bytes);
  const keyToVisit = async (name: Bytes): Promise<Bytes[]> => {
    const companion = parseCompanion(name);
    if (!companion) return name === context.ledgerKey ? [] : [name];
    const isLeft =
      companion.suffix === 'manifest' && Number(await connection.call('EXISTS', companion.key)) === 0;
    return isLeft ? [companion.key] : [];
  };
  for await (const page of paced(context, pattern.coarse)) {
    yield (
      await fanOutOver(
        page.filter((name) => pattern.matches(name)),
        keyToVisit,
      )
    ).flat();
  }
}
