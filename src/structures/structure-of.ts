import { hasCode, KeyshardError } from '../errors';
import type { StoredKey } from '../layout/stored-key';
import type { Subject } from '../protocol/collector/entries';
import type { Bytes } from '../redis/bytes';
import { defineScript } from '../redis/script';
import { bucketsOf, firstBucketKeys } from './counter/buckets';
import { assertCounterWhole } from './counter/damage';
import { counterSubject, readState, recordKey } from './counter/state';
import { objectSubject } from './object/keeper';
import { COLD, HOT, Partition } from './object/partition';
import type { Chunks } from './string/chunks';
import { StoredString } from './string/stored-string';

/** A structure that keeps its data beside the user's key, without a manifest. */
export interface Structure {
  readonly type: 'split object' | 'chunked string' | 'counter';
  /** Its entry in the index. */
  readonly subject: Subject;
  /** How many parts, chunks or buckets it has. */
  readonly pieces: number;
  readonly bytes?: number;
  /**
   * The keys that hold its data, in the order in which to delete them. The key that names the others comes last, so
   * that a delete which was killed can be run again.
   */
  readonly keys: Bytes[];
  /** The keys that describe it. Clients cache what these say, so only a purge may remove them. */
  readonly layoutKeys?: Bytes[];
  /** The user's key was deleted or replaced, and these are only the remains. */
  readonly hasEnded?: boolean;
  /** Rejects with LAYOUT_DAMAGED if it is known to have lost a piece. */
  readonly assertWhole: () => Promise<void>;
}

/**
 * KEYS: 1 a split object, 2 one of its parts.  ARGV: 1 its marker.
 * Reply: 1 if the object is still there and the part is not.
 */
const lacksPart = defineScript(
  'reads',
  `return redis.pcall('LINDEX', KEYS[1], 0) == ARGV[1] and redis.call('EXISTS', KEYS[2]) == 0`,
);

function lostPiece({ label }: StoredKey, piece: string): KeyshardError {
  return new KeyshardError(
    'LAYOUT_DAMAGED',
    `${label} is damaged: ${piece} is gone. Set it again, or DEL it.`,
  );
}

async function assertNoChunkLost(key: StoredKey, stored: StoredString): Promise<void> {
  try {
    await stored.assertWhole();
  } catch (error) {
    throw hasCode(error, 'VERSION_GONE') ? lostPiece(key, 'at least one of its chunks') : error;
  }
}

/** Checks only the hot and the cold part. Any other may have a TTL of its own, so its absence is no damage. */
async function assertNoPartLost(key: StoredKey, { parts, marker }: Partition): Promise<void> {
  const { connection, names } = key;
  for (const part of parts.filter((name) => name === HOT || name === COLD)) {
    const keys = [key.name, names.companion(`part.${part}`)];
    const isLost = await connection.run(lacksPart, names.slot, keys, [marker]);
    if (isLost) throw lostPiece(key, `its ${part} part`);
  }
}

async function counterAt({ connection, names }: StoredKey): Promise<Structure | undefined> {
  const state = await readState(connection, names);
  const { record, marker, hasEnded } = state;
  if (!record && !marker) return undefined;
  const otherBuckets = record ? bucketsOf(names, record).slice(1) : [];
  const otherKeys = otherBuckets.flatMap(({ key, account }) => [key, account]);
  return {
    type: 'counter',
    subject: counterSubject(names),
    pieces: record?.slots.length ?? 0,
    // The user's key is deleted last. Otherwise a new counter could begin meanwhile, and lose its buckets.
    keys: [...otherKeys, ...firstBucketKeys(names), names.key],
    layoutKeys: [recordKey(names)],
    hasEnded,
    assertWhole: () => assertCounterWhole(connection, names, state),
  };
}

function chunkedStringAt(key: StoredKey, stored: StoredString, chunks: Chunks): Structure {
  return {
    type: 'chunked string',
    subject: stored.subject,
    pieces: chunks.count,
    bytes: chunks.size,
    keys: [key.name, ...stored.chunkKeys(chunks), stored.registry],
    assertWhole: () => assertNoChunkLost(key, stored),
  };
}

function splitObjectAt(key: StoredKey, partition: Partition): Structure {
  const partKeys = partition.parts.map((part) => key.names.companion(`part.${part}`));
  return {
    type: 'split object',
    subject: objectSubject(key.name, partition),
    pieces: partKeys.length,
    keys: [...partKeys, key.name],
    assertWhole: () => assertNoPartLost(key, partition),
  };
}

/** The chunked string, split object or counter at a key. Undefined if it is none of these. */
export async function structureOf(key: StoredKey): Promise<Structure | undefined> {
  const stored = new StoredString(key.connection, key.name);
  const { chunks, otherKind } = await stored.readState();
  if (chunks) return chunkedStringAt(key, stored, chunks);
  if (otherKind === 'split object') {
    const marker = await key.connection.call<Bytes | null>('LINDEX', key.name, 0);
    if (marker) return splitObjectAt(key, Partition.fromMarker(marker, key.label));
  }
  return counterAt(key);
}

/** Rejects with LAYOUT_DAMAGED if the key is a structure that is known to have lost a piece. */
export async function assertStructureWhole(key: StoredKey): Promise<void> {
  const structure = await structureOf(key);
  await structure?.assertWhole();
}
