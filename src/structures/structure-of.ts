import { hasCode, KeyshardError } from '../errors';
import type { StoredKey } from '../layout/stored-key';
import type { Subject } from '../protocol/collector/entries';
import type { Bytes } from '../redis/bytes';
import { defineScript } from '../redis/script';
import { bucketsOf, firstBucketKeys } from './counter/buckets';
import { assertCounterWhole } from './counter/damage';
import { type CounterState, counterSubject, readState, recordKey } from './counter/state';
import { objectSubject } from './object/keeper';
import { COLD, HOT, Partition } from './object/partition';
import { StoredString } from './string/stored-string';

/** A structure that keeps its data beside the user's key, without a manifest. */
export interface Structure {
  readonly type: 'split object' | 'chunked string' | 'counter';
  /** Its entry in the index. */
  readonly subject: Subject;
  readonly pieces: number;
  readonly bytes?: number;
  /** The keys that hold its data. One that names the others comes last, so that a killed delete can go on. */
  readonly keys: Bytes[];
  /** What clients have cached, and so only a purge may remove. */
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

async function assertNoChunkLost(key: StoredKey, text: StoredString): Promise<void> {
  try {
    await text.assertWhole();
  } catch (error) {
    throw hasCode(error, 'VERSION_GONE') ? lostPiece(key, 'at least one of its chunks') : error;
  }
}

/** Any part but the hot and the cold one may have a TTL of its own, and so be gone by right. */
async function assertNoPartLost(key: StoredKey, { parts, marker }: Partition): Promise<void> {
  const { connection, names } = key;
  for (const part of parts.filter((name) => name === HOT || name === COLD)) {
    const keys = [key.name, names.companion(`part.${part}`)];
    const isLost = await connection.run(lacksPart, names.slot, keys, [marker]);
    if (isLost) throw lostPiece(key, `its ${part} part`);
  }
}

/** The key goes after the buckets, so that a counter which is created anew meanwhile loses none of its own. */
function counterAt({ connection, names }: StoredKey, state: CounterState): Structure | undefined {
  const { record, marker, hasEnded } = state;
  if (!record && !marker) return undefined;
  const others = record ? bucketsOf(names, record).slice(1) : [];
  return {
    type: 'counter',
    subject: counterSubject(names),
    pieces: record?.slots.length ?? 0,
    keys: [...others.flatMap(({ key, ledger }) => [key, ledger]), ...firstBucketKeys(names), names.key],
    layoutKeys: [recordKey(names)],
    hasEnded,
    assertWhole: () => assertCounterWhole(connection, names, state),
  };
}

export async function structureOf(key: StoredKey): Promise<Structure | undefined> {
  const { connection, names } = key;
  const text = new StoredString(connection, key.name);
  const { chunks, otherKind } = await text.readState();
  if (chunks) {
    return {
      type: 'chunked string',
      subject: text.subject,
      pieces: chunks.count,
      bytes: chunks.size,
      keys: [key.name, ...text.chunkKeys(chunks), text.registry],
      assertWhole: () => assertNoChunkLost(key, text),
    };
  }

  const marker = otherKind === 'split object' && (await connection.call<Bytes | null>('LINDEX', key.name, 0));
  if (!marker) return counterAt(key, await readState(connection, names));
  const partition = Partition.fromMarker(marker, key.label);
  const { parts } = partition;
  return {
    type: 'split object',
    subject: objectSubject(key.name, partition),
    pieces: parts.length,
    keys: [...parts.map((part) => names.companion(`part.${part}`)), key.name],
    assertWhole: () => assertNoPartLost(key, partition),
  };
}

/** Rejects with LAYOUT_DAMAGED if the key is a structure that is known to have lost a piece. */
export async function assertStructureWhole(key: StoredKey): Promise<void> {
  const structure = await structureOf(key);
  await structure?.assertWhole();
}
