import type { BatchSizer } from './batch-sizer';

/** How many single elements are sent first. */
const PROBES = 5;
/** A key with no more elements than this is moved without probes. */
const WORTH_PROBING = 2000;
/** A probe that takes longer than this has met a stall, and says nothing about the server. */
const MAX_FLOOR_MS = 30;

/**
 * Measures how long the server takes over the smallest write. Some services answer a write only once it is in their log,
 * and that wait must not pass for load and shrink the batches. So the first batches are *probes*, of one element each.
 */
export class WriteFloor {
  private probesLeft = 0;

  /**
   * `elements` is how many there are to write in all. The probes are timed by the first of `sizers`, and every sizer
   * gets the floor.
   */
  constructor(
    elements: number,
    private readonly sizers: readonly BatchSizer[],
  ) {
    if (elements <= WORTH_PROBING) return;
    this.probesLeft = PROBES;
    for (const sizer of sizers) sizer.floorMs = MAX_FLOOR_MS;
  }

  /** Whether the next batch is to be a probe. */
  get isProbing(): boolean {
    return this.probesLeft > 0;
  }

  /** Call it when a probe has been answered. */
  noteProbe(): void {
    const { lastMs } = this.sizers[0]!;
    for (const sizer of this.sizers) sizer.floorMs = Math.min(sizer.floorMs, lastMs);
    this.probesLeft--;
  }
}
