import { KeyshardError } from '../../errors';
import { formatBytes } from '../../quantities';

export const MAX_STRING_BYTES = 512 * 1024 * 1024;

export type Source = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

/** Always at least one piece, and all but the last are full. They are copies: a source may use its buffer again. */
export async function* inPieces(source: Source, pieceBytes: number, label: string): AsyncGenerator<Buffer> {
  let [parts, length, total] = [[] as Buffer[], 0, 0];
  for await (const bytes of source) {
    if ((total += bytes.length) > MAX_STRING_BYTES) {
      throw new KeyshardError(
        'TOO_LARGE',
        `Nothing was written to ${label}: a value can be up to ${formatBytes(MAX_STRING_BYTES)}.`,
      );
    }
    for (let at = 0; at < bytes.length;) {
      if (length === pieceBytes) {
        yield Buffer.concat(parts);
        [parts, length] = [[], 0];
      }
      const part = Buffer.from(bytes.subarray(at, at + pieceBytes - length));
      parts.push(part);
      [at, length] = [at + part.length, length + part.length];
    }
  }
  yield Buffer.concat(parts);
}
