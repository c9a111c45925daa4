import type { KeyNames } from '../../layout/names';
import { type Bytes, toBuffer } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { observed } from '../values';
import { CHUNK_BYTES, chunkGone, chunkKey, type Chunks } from './chunks';
import type { Pin } from './pin';
import { digestOffset, type StoredParts } from './stored-parts';

/** Enough to hide the network's delay, and few enough that other calls on the connection do not wait long. */
const PIECES_AHEAD = 6;

/** The bytes of a version in Redis. An adopted string is one chunk of any size, so a chunk may take several reads. */
export async function* readChunks(
  connection: Connection,
  names: KeyNames,
  { id, size, chunkBytes }: Chunks,
  pin?: Pin,
): AsyncGenerator<Buffer> {
  const lengthAt = (offset: number): number =>
    Math.min(CHUNK_BYTES, chunkBytes - (offset % chunkBytes), size - offset);
  const pieceAt = async (offset: number): Promise<Buffer> => {
    const key = chunkKey(names, id, Math.floor(offset / chunkBytes));
    const start = offset % chunkBytes;
    const length = lengthAt(offset);
    const piece = await connection.send<Bytes>(names.slot, 'GETRANGE', [key, start, start + length - 1]);
    if (piece.length === length) return toBuffer(piece);
    throw chunkGone(names.key);
  };
  const requests: Promise<Buffer>[] = [];
  let nextOffset = 0;
  while (nextOffset < size || requests.length > 0) {
    await pin?.keepAlive();
    while (nextOffset < size && requests.length < PIECES_AHEAD) {
      requests.push(observed(pieceAt(nextOffset)));
      nextOffset += lengthAt(nextOffset);
    }
    yield await requests.shift()!;
  }
}

/** The bytes of a version in a store. */
export async function* readParts(
  connection: Connection,
  names: KeyNames,
  parts: StoredParts,
  { id, parts: count }: Chunks,
  pin?: Pin,
): AsyncGenerator<Buffer> {
  const readDigests = async (): Promise<Bytes> => {
    const digests = await connection.call<Bytes | null>('GET', chunkKey(names, id, 0));
    if (digests === null) throw chunkGone(names.key);
    return digests;
  };
  const digests = await readDigests();
  for (let index = 0; index < count!; index++) {
    await pin?.keepAlive();
    const digest = digests.slice(digestOffset(index), digestOffset(index + 1));
    const request = parts.get(id, index, digest);
    let part: Buffer;
    try {
      part = await (pin ? pin.during(request) : request);
    } catch (error) {
      // If the version was replaced and removed meanwhile, this throws VERSION_GONE instead of blaming the store.
      await readDigests();
      throw error;
    }
    yield part;
  }
}
