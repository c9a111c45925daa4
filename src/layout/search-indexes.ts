import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, isTransient } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import type { Primary } from '../redis/nodes';

/** A search index takes each hash whose name starts with one of its prefixes for a document. */
export interface HashIndex {
  readonly name: Bytes;
  readonly prefixes: readonly Bytes[];
}

export interface HashIndexes {
  readonly found: readonly HashIndex[];
  /** False if the server has a search module, and would not show all its indexes. */
  readonly isComplete: boolean;
}

/** One entry of a map, which RESP2 gives as a flat array. */
function entryOf(map: unknown, name: string): unknown {
  if (!Array.isArray(map)) return (map as Record<string, unknown> | null | undefined)?.[name];
  const at = map.findIndex((item, index) => index % 2 === 0 && item === name);
  return at < 0 ? undefined : map[at + 1];
}

/** The prefixes of an index on hashes, from its FT.INFO. One on JSON has none, and one that names none takes all hashes. */
function hashPrefixesIn(info: unknown): Bytes[] {
  // MemoryDB has no index_definition, and its name for the prefixes is key_prefixes. Dragonfly may give one prefix.
  const definition = entryOf(info, 'index_definition') ?? info;
  if (entryOf(definition, 'key_type') !== 'HASH') return [];
  const listed = ['prefixes', 'key_prefixes', 'prefix'].flatMap((name) => entryOf(definition, name) ?? []);
  return listed.length > 0 ? (listed as Bytes[]) : [NO_BYTES];
}

/** Asks one node about its search indexes, as RediSearch, Redis 8 and Valkey's search module report them. */
export async function readHashIndexes(connection: Connection, node: Primary): Promise<HashIndexes> {
  let isComplete = true;
  // The search modules' errors have no common prefix, so any lasting error counts as a refusal to answer.
  const ask = <Reply>(command: Keyword, args: Arg[]): Promise<Reply | undefined> =>
    connection.send<Reply>(node, command, args).catch((error: unknown) => {
      if (!isReplyError(error) || isTransient(error)) throw error;
      const hasNoSearch = command === 'FT._LIST' && /unknown command/i.test(error.message);
      if (!hasNoSearch) isComplete = false;
      return undefined;
    });
  const names = (await ask<Iterable<Bytes>>('FT._LIST', [])) ?? [];
  const found = await fanOutOver([...names], async (name) => ({
    name,
    prefixes: hashPrefixesIn(await ask('FT.INFO', [name])),
  }));
  return { found, isComplete };
}
