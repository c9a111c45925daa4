import { type BatchQueue, BatchSizer } from '../../pacing/batch-sizer';
import { TINY_KEY_ELEMENTS } from '../../pacing/pacer';
import { WriteFloor } from '../../pacing/write-floor';
import { sum } from '../../quantities';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import { fanOutOver } from '../../redis/fan-out';
import type { Batch, CopyBuffer } from './copy-buffer';
import type { Pacing } from './pacing';

/** A script call costs about as much as this many elements. */
const CALL_COST = 8;

/** The batches that are sent together: about a millisecond of work, in one script or many. */
type Wave = Batch[];

export interface WriterTerms {
  /** How many elements there are to write in all. */
  readonly elements: number;
  /** Sends one batch to its shard. It must be safe to repeat. */
  send(batch: Batch): Promise<number>;
  /** Hears of the elements of each wave that has been sent. If it is given, they count against the rate. */
  readonly onElements?: (count: number) => void;
  /** A wave waits until it cannot make Redis evict keys. */
  readonly waitsForRoom: boolean;
}

/** The queue for a pass's batches. */
export function queueFor(elements: number, usual: BatchQueue): BatchQueue {
  return elements < TINY_KEY_ELEMENTS ? 'tiny key' : usual;
}

/** Sends buffers to their shards, at the pace that the servers allow. */
export class WaveWriter {
  /** Two, so that one wave is made ready while Redis works on the other. */
  private readonly sizers: [BatchSizer, BatchSizer];
  private readonly floor: WriteFloor;

  constructor(
    private readonly pacing: Pacing,
    private readonly terms: WriterTerms,
  ) {
    const sizerFor = (queue: BatchQueue): BatchSizer =>
      new BatchSizer(2 * BATCH_ELEMENTS, queueFor(terms.elements, queue));
    this.sizers = [sizerFor('write'), sizerFor('second write')];
    this.floor = new WriteFloor(terms.elements, this.sizers);
  }

  /** Empties a buffer. Resolves to the sum of what `send` gave. */
  async write(buffered: CopyBuffer): Promise<number> {
    const waves = this.wavesOf(buffered);
    let total = await this.probe(waves);
    await fanOutOver(this.sizers, async (sizer) => {
      // Both loops draw on one generator. A failure in one ends the generator, and so the other loop too.
      for (const wave of waves) {
        const own = await this.send(wave, sizer);
        total += own;
      }
    });
    return total;
  }

  /** Sends the first waves one at a time, to measure how long the smallest write takes: see WriteFloor. */
  private async probe(waves: Generator<Wave>): Promise<number> {
    let total = 0;
    while (this.floor.isProbing) {
      const next = waves.next();
      if (next.done) break;
      total += await this.send(next.value, this.sizers[0], { isProbe: true });
      this.floor.noteProbe();
    }
    return total;
  }

  /** Cuts a buffer into waves. Each is sized as it is made, by what the pacer has learned from those before it. */
  private *wavesOf(buffered: CopyBuffer): Generator<Wave> {
    const size = (): number => (this.floor.isProbing ? 1 : this.pacing.pacer.sizeFrom(this.sizers[0]));
    let wave: Wave = [];
    let cost = 0;
    let bytes = 0;
    for (const batch of buffered.takeBatches(() => Math.min(size(), BATCH_ELEMENTS))) {
      const wouldOverflow = cost + batch.fields.length > size() || bytes + batch.bytes > BATCH_BYTES;
      if (wave.length > 0 && wouldOverflow) {
        yield wave;
        wave = [];
        cost = 0;
        bytes = 0;
      }
      wave.push(batch);
      cost += batch.fields.length + CALL_COST;
      bytes += batch.bytes;
    }
    if (wave.length > 0) yield wave;
  }

  private async send(wave: Wave, sizer: BatchSizer, { isProbe = false } = {}): Promise<number> {
    const { terms } = this;
    const { pacer, checkpoint, need } = this.pacing;
    const elements = sum(wave.map((batch) => batch.fields.length));
    await pacer.untilDue(terms.onElements ? elements : 0, checkpoint, need);
    const cost = elements + wave.length * CALL_COST;
    const sendAll = (): Promise<number[]> => fanOutOver(wave, (batch) => terms.send(batch));
    const timed = (): Promise<number[]> =>
      pacer.timed(sizer, sendAll, () => (isProbe ? 0 : cost), checkpoint);
    const load = { elements: cost, bytes: sum(wave.map((batch) => batch.bytes)) };
    const results = await (terms.waitsForRoom ? pacer.sendWhenItFits(load, checkpoint, timed) : timed());
    terms.onElements?.(elements);
    return sum(results);
  }
}
