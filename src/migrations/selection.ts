import { invalidArgument } from '../arguments';
import { parseCompanion } from '../layout/names';
import { type Bytes, nameToBytes, toBytes } from '../redis/bytes';
import { escapeGlob, scanKeyspace } from '../redis/keyspace';
import { printable } from '../redis/quoting';
import type { Work } from './migration';

/** One key, or a SCAN pattern. */
export type Selection = { key: string | Buffer; match?: never } | { match: string; key?: never };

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
export async function* matching(
  work: Work,
  pattern: Bytes,
  keepsCompanions = false,
): AsyncGenerator<Bytes[]> {
  const { connection, pacer, checkpoint } = work;
  for await (const page of scanKeyspace(connection, (escapeGlob(connection.prefix) + pattern) as Bytes)) {
    await pacer.turn(0, checkpoint);
    yield [...new Set(page)].filter(
      (name) => name !== work.ledgerKey && (keepsCompanions || !parseCompanion(name)),
    );
  }
}

export async function* selected(work: Work, { key, match }: Selection): AsyncGenerator<Bytes[]> {
  if (match === undefined) yield [work.connection.fullKey(key)];
  else yield* matching(work, toBytes(match));
}
