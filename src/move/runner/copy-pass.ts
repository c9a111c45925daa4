import type { Checkpoint, Pacer } from '../../pacing/pacer';
import { isEvicting } from '../../pacing/room';
import type { Move } from '../../protocol/move';
import type { Bookmark } from '../../protocol/progress-record';
import { plural, sum } from '../../quantities';
import type { WalkPosition } from '../../redis/cursor-walk';
import { allEnded } from '../../redis/fan-out';
import { type Batch, CopyBuffer } from './copy-buffer';
import { moveStopped, type Pacing } from './pacing';
import { PageReader } from './page-reader';
import { queueFor, WaveWriter } from './wave-writer';

// A page scatters over all target shards, so pages are buffered until each shard has a batch worth sending.
const ELEMENTS_PER_SHARD = 200;
export const MAX_BUFFERED_BYTES = 32_000_000;

export interface PassEvents {
  readonly checkpoint: Checkpoint;
  readonly onElements: (count: number) => void;
  /** All that comes before `position` has reached its target. */
  onPosition(position: WalkPosition, elements: number): void;
}

/** How many elements are worth a round of writes. */
export function elementsPerRound({ target }: Move, { rate }: Pacer): number {
  return Math.min(target.shards * ELEMENTS_PER_SHARD, rate / 2);
}

/** Sends a batch to its target shard, and resolves to how many of the elements that shard lacked. */
export async function copyBatch(move: Move, { shard, fields, values }: Batch): Promise<number> {
  const { missing, different } = await move.copy(shard, fields, values);
  if (different === 0 || move.manifest.cache) return missing;
  throw moveStopped(
    move.key,
    `verification found ${plural(different, move.type.elementNoun)} with another value in the new shards. Something else is writing to them.`,
  );
}

/** Reads the frozen sources, inserts what the targets lack and compares the rest. */
export class CopyPass {
  /** Two, so that one is filled while the other is written, and Redis and this process work at the same time. */
  private readonly buffers: [CopyBuffer, CopyBuffer];

  constructor(
    private readonly move: Move,
    private readonly frozenLengths: readonly number[],
    private readonly readsFieldTtls: boolean,
    private readonly pacer: Pacer,
    private readonly events: PassEvents,
  ) {
    this.buffers = [new CopyBuffer(move.target.shards), new CopyBuffer(move.target.shards)];
  }

  /** Goes over the sources once, starting at `from`. Resolves to the number of elements that the targets lacked. */
  async run(stage: Bookmark['stage'], from?: WalkPosition): Promise<number> {
    const { move, pacer, events, frozenLengths: lengths, readsFieldTtls } = this;
    const elements = sum(lengths);
    // Verifying adds next to nothing, so it goes on when the copy has left the server nearly full.
    const pacing: Pacing = {
      pacer,
      checkpoint: events.checkpoint,
      need: stage === 'copy' ? 'adds data' : 'none',
    };
    const reader = new PageReader(move, pacing, {
      shards: [...lengths.keys()],
      lengths,
      isEvicting: await isEvicting(move.key.connection),
      readsFieldTtls,
      queue: queueFor(elements, 'read'),
      from,
    });
    const send = (batch: Batch): Promise<number> => copyBatch(move, batch);
    const writer = new WaveWriter(pacing, {
      elements,
      send,
      onElements: events.onElements,
      waitsForRoom: true,
    });

    let missing = 0;
    let [full, empty] = this.buffers;
    await this.gather(reader, full);
    while (!reader.isDone) {
      const [inserted] = await allEnded([
        this.write(writer, full, reader.position),
        this.gather(reader, empty),
      ]);
      missing += inserted;
      const written = full;
      full = empty;
      empty = written;
    }
    return missing + (await this.write(writer, full, reader.position));
  }

  /** Reads pages into a buffer, until that has enough for a round of writes. */
  private async gather(reader: PageReader, into: CopyBuffer): Promise<void> {
    const { move, pacer } = this;
    const enough = elementsPerRound(move, pacer);
    while (!reader.isDone && into.elements < enough && into.bytes < MAX_BUFFERED_BYTES) {
      await reader.next((field, value) => into.add(move.targetOf(field), field, value));
    }
  }

  /** Empties a buffer, which has all that comes before `position`, into the targets. Resolves to how many elements they lacked. */
  private async write(writer: WaveWriter, buffered: CopyBuffer, position: WalkPosition): Promise<number> {
    const { elements } = buffered;
    const missing = await writer.write(buffered);
    this.events.onPosition(position, elements);
    return missing;
  }
}
