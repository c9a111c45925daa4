/**
 * A reply up to this length does not count against the limit on memory. That leaves out the pages of a read in steps,
 * which can wait for room and so need not be dropped.
 */
const UNCOUNTED_BYTES = 4_000_000;
/** About what a value takes in Node's heap beside its bytes, once the reply has been decoded. */
const BYTES_PER_VALUE = 75;

/** Where replies that are held in memory are counted. */
export interface FrameMemory {
  /** A negative amount gives memory back. */
  add(bytes: number): void;
  /** The error for a reply that may not grow by `more` bytes, to a `total`. */
  reasonToDrop(total: number, more: number): Error | undefined;
}

/** Adds to an error about memory that Redis has run the command all the same, and only its reply was dropped. */
export function asDropped(noRoom: Error): Error {
  noRoom.message = `Redis has run the command, but its reply was dropped. ${noRoom.message}`;
  return noRoom;
}

/** What has come of a reply that is not whole yet. Past the limit on memory, the rest of it is thrown away. */
export class PartialReply {
  length = 0;
  private pieces: Buffer[] = [];
  private counted = 0;
  private refusal: Error | undefined;

  constructor(
    /** The reply's first byte, which tells its kind. */
    readonly firstByte: number,
    private readonly memory: FrameMemory | undefined,
  ) {}

  /** Adds a piece. `values` is how many values the reply has had so far. */
  add(piece: Buffer, values: number): void {
    if (this.refusal) return;
    this.pieces.push(piece);
    this.length += piece.length;
    if (this.length > UNCOUNTED_BYTES && this.memory) this.count(this.memory, values);
  }

  /** All that has come, or the reason why it was not kept. */
  end(): Buffer | Error {
    const outcome = this.refusal ?? Buffer.concat(this.pieces);
    this.discard();
    return outcome;
  }

  discard(): void {
    this.memory?.add(-this.counted);
    this.counted = 0;
    this.pieces = [];
    this.length = 0;
  }

  private count(memory: FrameMemory, values: number): void {
    // Joining the pieces makes a second copy.
    const total = 2 * this.length + values * BYTES_PER_VALUE;
    const noRoom = memory.reasonToDrop(total, total - this.counted);
    if (noRoom) {
      this.refusal = asDropped(noRoom);
      this.discard();
      return;
    }
    memory.add(total - this.counted);
    this.counted = total;
  }
}
