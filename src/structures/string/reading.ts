import type { KeyNames } from '../../layout/names';
import { type Bytes, toBuffer } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { observed } from '../values';
import { CHUNK_BYTES, chunkGone, chunkKey, type Chunks } from './chunks';
import type { Pin } from './pin';
import { DIGEST_LENGTH, type StoredParts } from './stored-parts';

/** Enough to hide the network's delay, and few enough that other calls on the connection do not wait long. */
const PIECES_AHEAD = 6;

export async function* readChunks(
  connection: Connection,
  names: KeyNames,
  { id, size, chunkBytes }: Chunks,
  pin?: Pin,
): AsyncGenerator<Buffer> {
  const lengthAt = (offset: number): number =>
    Math.min(CHUNK_BYTES, chunkBytes - (offset % chunkBytes), size - offset);
  const pieceAt = async (offset: number): Promise<Buffer> => {
    const [start, length] = [offset % chunkBytes, lengthAt(offset)];
    const piece = await connection.send<Bytes>(names.slot, 'GETRANGE', [
      chunkKey(names, id, Math.floor(offset / chunkBytes)),
      start,
      start + length - 1,
    ]);
    if (piece.length === length) return toBuffer(piece);
    throw chunkGone(names.key);
  };
  const requests: Promise<Buffer>[] = [];
  for (let offset = 0; offset < size || requests.length > 0;) {
    await pin?.hold();
    for (; offset < size && requests.length < PIECES_AHEAD; offset += lengthAt(offset)) {
      requests.push(observed(pieceAt(offset)));
    }
    yield await requests.shift()!;
  }
}

export async function* readParts(
  connection: Connection,
  names: KeyNames,
  parts: StoredParts,
  { id, parts: count }: Chunks,
  pin?: Pin,
): AsyncGenerator<Buffer> {
  const readDigests = async (): Promise<Bytes> =>
    (await connection.call<Bytes | null>('GET', chunkKey(names, id, 0))) ??
    Promise.reject(chunkGone(names.key));
  const digests = await readDigests();
  for (let index = 0; index < count!; index++) {
    await pin?.hold();
    const digest = digests.slice(1 + index * DIGEST_LENGTH).slice(0, DIGEST_LENGTH);
    // It may have been replaced and removed meanwhile.
    const part = parts.get(id, index, digest);
    yield await (pin?.during(part) ?? part).catch((error: unknown) =>
      readDigests().then(() => Promise.reject(error)),
    );
  }
}
