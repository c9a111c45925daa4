import type { KeyNames } from '../layout/names';
import type { StoredKey } from '../layout/stored-key';
import type { Subject } from '../protocol/collector/entries';
import type { Bytes } from '../redis/bytes';
import { bucketsOf, firstBucketKeys } from './counter/buckets';
import { type CounterState, counterSubject, readState, recordKey } from './counter/state';
import { objectSubject } from './object/keeper';
import { Partition } from './object/partition';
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
}

/** The key goes after the buckets, so that a counter which is created anew meanwhile loses none of its own. */
function counterAt(names: KeyNames, { record, marker, hasEnded }: CounterState): Structure | undefined {
  if (!record && !marker) return undefined;
  const others = record ? bucketsOf(names, record).slice(1) : [];
  return {
    type: 'counter',
    subject: counterSubject(names),
    pieces: record?.slots.length ?? 0,
    keys: [...others.flatMap(({ key, ledger }) => [key, ledger]), ...firstBucketKeys(names), names.key],
    layoutKeys: [recordKey(names)],
    hasEnded,
  };
}

export async function structureOf(key: StoredKey): Promise<Structure | undefined> {
  const { connection, names } = key;
  const text = new StoredString(connection, key.name);
  const { chunks, otherKind } = await text.readState();
  if (chunks)
    return {
      type: 'chunked string',
      subject: text.subject,
      pieces: chunks.count,
      bytes: chunks.size,
      keys: [key.name, ...text.chunkKeys(chunks), text.registry],
    };

  const marker = otherKind === 'split object' && (await connection.call<Bytes | null>('LINDEX', key.name, 0));
  if (!marker) return counterAt(names, await readState(connection, names));
  const partition = Partition.fromMarker(marker, key.label);
  const { parts } = partition;
  return {
    type: 'split object',
    subject: objectSubject(key.name, partition),
    pieces: parts.length,
    keys: [...parts.map((part) => names.companion(`part.${part}`)), key.name],
  };
}
