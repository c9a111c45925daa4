import { KeyshardError } from '../../errors';
import { formatBytes } from '../../quantities';

const MAX_STRING_BYTES = 512 * 1024 * 1024;

export type Source = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

/**
 * Cuts a source into pieces of `pieceBytes`. Only the last may be shorter, and an empty source gives one empty piece.
 * They are copies, since a source may use its buffer again.
 */
export async function* inPieces(source: Source, pieceBytes: number, label: string): AsyncGenerator<Buffer> {
  let fragments: Buffer[] = [];
  let room = pieceBytes;
  let total = 0;
  for await (const bytes of source) {
    total += bytes.length;
    if (total > MAX_STRING_BYTES) {
      throw new KeyshardError(
        'TOO_LARGE',
        `Nothing was written to ${label}: a value can be up to ${formatBytes(MAX_STRING_BYTES)}.`,
      );
    }
    let at = 0;
    while (at < bytes.length) {
      if (room === 0) {
        yield Buffer.concat(fragments);
        fragments = [];
        room = pieceBytes;
      }
      const fragment = Buffer.from(bytes.subarray(at, at + room));
      fragments.push(fragment);
      at += fragment.length;
      room -= fragment.length;
    }
  }
  yield Buffer.concat(fragments);
}
