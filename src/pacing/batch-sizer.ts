/** How long the cheapest batches should take, which leaves the slower ones near 1 ms. */
const TARGET_MS = 0.8;
const MIN_SIZE = 16;
/** How many recent batches the size is worked out from. */
const SAMPLES = 12;

/** Which of the pacer's queues a batch waits in. A queue has one batch under way at a time. */
export type BatchQueue = 'read' | 'write' | 'second write' | 'tiny key';

/** Finds how many elements a command can take in about a millisecond. */
export class BatchSizer {
  /** How many elements the next batch should have. */
  size = MIN_SIZE * 2;
  /**
   * How long the server takes over the smallest batch. It is taken off each batch's time, in place of the round trip if
   * it is longer, since that wait is no load on the server. `WriteFloor` measures it.
   */
  floorMs = 0;
  /** How long the last batch took, with its round trip. */
  lastMs = 0;
  private readonly recentMsPerElement: number[] = [];

  constructor(
    private readonly maxSize: number,
    readonly queue: BatchQueue = 'write',
  ) {}

  /** Learns from a batch. Waiting behind other commands only ever adds time, so the cheapest recent batch shows the real cost. */
  record(elements: number, ms: number): void {
    // The time of a batch that is far from full is mostly overhead.
    if (elements < this.size / 4) return;
    this.recentMsPerElement.push(Math.max(ms, 0.01) / elements);
    if (this.recentMsPerElement.length > SAMPLES) this.recentMsPerElement.shift();
    const fits = Math.floor(TARGET_MS / Math.min(...this.recentMsPerElement));
    this.size = Math.max(MIN_SIZE, Math.min(fits, this.size * 2, this.maxSize));
  }
}
