const LF = '\n'.charCodeAt(0);
const MINUS = '-'.charCodeAt(0);
const ZERO = '0'.charCodeAt(0);

/**
 * By a value's first byte: how many values follow for each item that its header counts, or -1 if the header counts
 * bytes.
 */
const FOLLOWING = new Int8Array(256);
for (const [kinds, following] of [
  ['$=!', -1],
  ['*~>', 1],
  ['%|', 2],
] as const) {
  for (const kind of Buffer.from(kinds)) FOLLOWING[kind] = following;
}
const ATTRIBUTES = '|'.charCodeAt(0);

/** Finds where a server's replies end. It keeps none of their bytes, so a reply of any size can pass through. */
export class ReplyFramer {
  /** How many values have been passed since the caller last reset this count. */
  valuesSeen = 0;
  private valuesLeft = 1;
  private bytesLeft = 0;
  /** The first byte of the line that is being read, or 0 between lines. */
  private kind = 0;
  private count = 0;
  private isNull = false;

  /** Where the present reply ends in `chunk`, looking from `start`, or -1 if it goes on. */
  endIn(chunk: Buffer, start: number): number {
    for (let at = start; at < chunk.length;) {
      let hasValueEnded: boolean;
      if (this.bytesLeft > 0) {
        const skipped = Math.min(this.bytesLeft, chunk.length - at);
        at += skipped;
        this.bytesLeft -= skipped;
        hasValueEnded = this.bytesLeft === 0;
      } else {
        hasValueEnded = this.takeByteOfLine(chunk[at]!);
        at++;
      }
      if (!hasValueEnded) continue;
      this.valuesSeen++;
      this.valuesLeft--;
      if (this.valuesLeft > 0) continue;
      this.valuesLeft = 1;
      return at;
    }
    return -1;
  }

  /** True if the byte ends a value. A list's header counts as a value, and adds the list's items to `valuesLeft`. */
  private takeByteOfLine(byte: number): boolean {
    if (byte === LF) return this.endLine();
    if (this.kind === 0) this.kind = byte;
    else if (byte === MINUS) this.isNull = true;
    else if (byte >= ZERO) this.count = this.count * 10 + byte - ZERO;
    return false;
  }

  /** False if the value's own bytes follow. */
  private endLine(): boolean {
    const following = this.isNull ? 0 : FOLLOWING[this.kind]!;
    if (following < 0) this.bytesLeft = this.count + 2;
    else if (following > 0) this.valuesLeft += following * this.count + Number(this.kind === ATTRIBUTES);
    this.kind = 0;
    this.count = 0;
    this.isNull = false;
    return following >= 0;
  }
}
