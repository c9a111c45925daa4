import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, isTransient } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import type { Primary } from '../redis/nodes';

/** A search index on hashes. It treats each hash whose name starts with one of its prefixes as a document. */
export interface HashIndex {
  readonly name: Bytes;
  readonly prefixes: readonly Bytes[];
}

export interface HashIndexes {
  readonly found: readonly HashIndex[];
  /** False if the server has a search module, and would not show all its indexes. */
  readonly isComplete: boolean;
}

/** The value under `name` in a map reply, which RESP2 gives as a flat array. */
function valueIn(map: unknown, name: string): unknown {
  if (!Array.isArray(map)) return (map as Record<string, unknown> | null | undefined)?.[name];
  const at = map.findIndex((item, index) => index % 2 === 0 && item === name);
  return at < 0 ? undefined : map[at + 1];
}

/**
 * The key prefixes of an index, from its FT.INFO. The list is empty for an index on JSON. An index on hashes that names
 * no prefix covers every hash, so it gets the empty prefix.
 */
function hashPrefixesIn(info: unknown): Bytes[] {
  // MemoryDB has no index_definition, and its name for the prefixes is key_prefixes. Dragonfly may give one prefix.
  const definition = valueIn(info, 'index_definition') ?? info;
  if (valueIn(definition, 'key_type') !== 'HASH') return [];
  const listed = ['prefixes', 'key_prefixes', 'prefix'].flatMap((name) => valueIn(definition, name) ?? []);
  return listed.length > 0 ? (listed as Bytes[]) : [NO_BYTES];
}

/** Asks one node about its search indexes, as RediSearch, Redis 8 and Valkey's search module report them. */
export async function readHashIndexes(connection: Connection, node: Primary): Promise<HashIndexes> {
  let isComplete = true;
  // The search modules' errors have no common prefix, so any error that is not transient counts as no answer.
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
