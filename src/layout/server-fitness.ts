import { KeyshardError } from '../errors';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { primaries, readInfo } from '../redis/nodes';
import { quoted } from '../redis/quoting';
import { joiningRuns } from '../redis/shared-runs';
import type { ShardSet } from './names';
import { type HashIndex, readHashIndexes } from './search-indexes';
import type { Layout, StoredKey } from './stored-key';

// Two things make a server unfit for spreading data over several keys: a search index over them, and Active-Active.

/** Data that is about to be spread over several keys. */
export interface DataToDivide {
  readonly label: string;
  /** Whether the data is, or would be, in hashes whose names start with `prefix`. Absent if it uses no hashes. */
  readonly hasHashesUnder?: (prefix: Bytes) => boolean;
}

interface Facts {
  readonly isActiveActive: boolean;
  readonly indexes: readonly HashIndex[];
  readonly knowsAllIndexes: boolean;
}

const FACTS_FRESH_MS = 5000;

const lastRead = perDatabase((): { at: number; facts?: Facts } => ({ at: -Infinity }));
const factReads = joiningRuns<Facts>();

async function readFacts(connection: Connection): Promise<Facts> {
  const nodes = await primaries(connection);
  const [crdt, ...indexes] = await Promise.all([
    // Redis Enterprise documents this section of INFO for an Active-Active database. Other servers leave it empty.
    readInfo(connection, nodes[0]!, 'CRDT'),
    ...nodes.map((node) => readHashIndexes(connection, node)),
  ]);
  return {
    isActiveActive: crdt?.crdt_config_version !== undefined || crdt?.crdt_replid !== undefined,
    indexes: indexes.flatMap(({ found }) => found),
    knowsAllIndexes: indexes.every(({ isComplete }) => isComplete),
  };
}

/** The error to refuse the data with, if the server is unfit for it. */
function objectionTo({ label, hasHashesUnder }: DataToDivide, facts: Facts): KeyshardError | undefined {
  if (facts.isActiveActive) {
    return new KeyshardError(
      'UNSUPPORTED_SERVER',
      `keyshard will not change the layout of ${label}: this is an Active-Active database, where writes from other regions would be lost. See docs/services.md.`,
    );
  }
  const index = hasHashesUnder && facts.indexes.find(({ prefixes }) => prefixes.some(hasHashesUnder));
  if (!index) return undefined;
  return new KeyshardError(
    'INDEXED',
    `${label} cannot be spread over several hashes: the search index ${quoted(index.name)} would take each for a document of its own. ` +
      `Keep it plain, or give the index a PREFIX that leaves it out.`,
  );
}

/** Throws if the server is unfit. Resolves to notices of what could not be checked. */
export async function refuseUnfitServer(connection: Connection, spread: DataToDivide): Promise<string[]> {
  const known = lastRead(connection);
  const isStale = performance.now() - known.at >= FACTS_FRESH_MS;
  // Cached facts that would give an error are read again, so that a corrected server counts at once.
  if (!known.facts || isStale || objectionTo(spread, known.facts)) {
    known.facts = await factReads(connection, NO_BYTES, () => readFacts(connection));
    known.at = performance.now();
  }
  const objection = objectionTo(spread, known.facts);
  if (objection) throw objection;
  const isUnchecked = spread.hasHashesUnder && !known.facts.knowsAllIndexes;
  return isUnchecked ? ['Search indexes could not be checked: FT._LIST or FT.INFO is blocked.'] : [];
}

/** As `refuseUnfitServer`, for a key that is to have shards like those of `example`. One shard is fine on any server. */
export function refuseUnfitSharding(key: StoredKey, type: string, example: ShardSet): Promise<string[]> {
  if (example.shards === 1) return Promise.resolve([]);
  const hasHashesUnder = (prefix: Bytes): boolean => {
    if (key.name.startsWith(prefix)) return true;
    // A shard's name begins as the key's does, up to the key's first brace.
    const commonStart = key.name.split('{')[0]!;
    if (!prefix.startsWith(commonStart)) return false;
    const exampleNames = key.names.dataKeys(example);
    return exampleNames.some((name) => name.startsWith(prefix));
  };
  const spread: DataToDivide = {
    label: key.label,
    hasHashesUnder: type === 'hash' ? hasHashesUnder : undefined,
  };
  return refuseUnfitServer(key.connection, spread);
}

/**
 * As `refuseUnfitSharding`, for a key that is about to be created sharded. A key that was sharded before its
 * deletion is let through: it only comes back as it was, and its writers must go on working.
 */
export async function refuseUnfitCreation(
  { key, manifest }: Layout,
  type: string,
  home: ShardSet,
): Promise<void> {
  if (manifest.lastShards === null) await refuseUnfitSharding(key, type, home);
}
