import { KeyshardError } from '../../errors';
import { type BatchQueue, BatchSizer, MAX_FLOOR_MS, PROBES, WORTH_PROBING } from '../../pacing/batch-sizer';
import type { MemoryNeed } from '../../pacing/health';
import { type Checkpoint, type Pacer, TINY_KEY_ELEMENTS } from '../../pacing/pacer';
import { isEvicting } from '../../pacing/room';
import type { CopyResult, Move } from '../../protocol/move';
import type { Bookmark } from '../../protocol/progress-record';
import { plural, sum } from '../../quantities';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Arg, Delivery } from '../../redis/command';
import {
  CursorWalk,
  fieldsOf,
  type Page,
  type ReadPage,
  type ScanReply,
  START,
  type WalkPosition,
} from '../../redis/cursor-walk';
import { allEnded, fanOutOver } from '../../redis/fan-out';
import { anyFieldTtl, FIELD_TTL_REMEDY } from '../plan/field-ttls';
import { BoundedWalk } from './bounded-walk';
import { type Batch, CopyBuffer } from './copy-buffer';

// A page scatters over all target shards, so pages are buffered until each shard has a batch worth sending.
const ELEMENTS_PER_SHARD = 200;
const MAX_BUFFERED_BYTES = 32_000_000;
/** A script call costs about as much as this many elements. */
const CALL_COST = 8;

/** The batches that are sent together: about a millisecond of work, in one script or many. */
type Wave = Batch[];
type Walk = CursorWalk | BoundedWalk;

export interface PassEvents {
  readonly checkpoint: Checkpoint;
  onElements(count: number): void;
  /** All that comes before `position` has reached its target. */
  onPosition(position: WalkPosition, elements: number): void;
}

/** Reads the frozen sources, inserts what the targets lack and compares the rest. */
export class CopyPass {
  /** Two, so that one is filled while the other is written, and Redis and this process work at the same time. */
  private readonly buffers: [CopyBuffer, CopyBuffer];
  private probesLeft = 0;
  /** Verifying adds next to nothing, so it goes on when the copy has left the server nearly full. */
  private memoryNeed: MemoryNeed = 'adds data';
  private readonly readSizer: BatchSizer;
  /** Two, so that one wave is made ready while Redis works on the other. */
  private readonly writeSizers: [BatchSizer, BatchSizer];

  constructor(
    private readonly move: Move,
    private readonly frozenLengths: readonly number[],
    private readonly checksFieldTtls: boolean,
    private readonly pacer: Pacer,
    private readonly events: PassEvents,
  ) {
    const isTiny = sum(frozenLengths) < TINY_KEY_ELEMENTS;
    const sizerFor = (queue: BatchQueue): BatchSizer =>
      new BatchSizer(2 * BATCH_ELEMENTS, isTiny ? 'tiny key' : queue);
    this.readSizer = sizerFor('read');
    this.writeSizers = [sizerFor('write'), sizerFor('second write')];
    this.buffers = [new CopyBuffer(move.target.shards), new CopyBuffer(move.target.shards)];
  }

  /** Goes over the sources once, starting at `from`. Resolves to the number of elements that the targets lacked. */
  async run(stage: Bookmark['stage'], from?: WalkPosition): Promise<number> {
    const walk = await this.startWalk(from);
    this.memoryNeed = stage === 'copy' ? 'adds data' : 'none';
    this.probesLeft = sum(this.frozenLengths) > WORTH_PROBING ? PROBES : 0;

    let missing = 0;
    let [full, empty] = this.buffers;
    await this.gather(walk, full);
    while (!walk.isDone) {
      const [inserted] = await allEnded([this.write(full, walk.position), this.gather(walk, empty)]);
      missing += inserted;
      const written = full;
      full = empty;
      empty = written;
    }
    return missing + (await this.write(full, walk.position));
  }

  private async startWalk(from: WalkPosition | undefined): Promise<Walk> {
    const { key, source, type } = this.move;
    if (await isEvicting(key.connection)) return new BoundedWalk(this.move, from);
    const read: ReadPage = (...page) => this.readPage(...page);
    return new CursorWalk(key.connection, source.shards, type.scanWidth, read, { from });
  }

  /** A plain scan, which does not check the move's phase: if the move has ended meanwhile, the targets refuse what it read. */
  private async readPage(
    shard: number,
    cursor: Bytes,
    count: number,
    delivery: Delivery,
  ): Promise<ScanReply> {
    if (cursor === START && this.frozenLengths[shard] === 0) return [START, []];
    const { key, type } = this.move;
    const { slot, frozen } = this.move.sourceKeys(shard);
    return key.connection.send<ScanReply>(slot, type.scan, [frozen, cursor, 'COUNT', count], delivery);
  }

  private async refuseFieldTtls({ shard, items }: Page): Promise<void> {
    const { key, type } = this.move;
    const { slot, frozen } = this.move.sourceKeys(shard);
    const ask = (args: Arg[]): Promise<number[]> =>
      key.connection.send(slot, 'HPEXPIRETIME', [frozen, ...args]);
    if (await anyFieldTtl(fieldsOf(items, type.scanWidth), ask)) throw this.stop(FIELD_TTL_REMEDY);
  }

  /** Reads when the pacer allows. Where a reply could make Redis evict keys, it also waits until the reply fits. */
  private async nextPages(walk: Walk): Promise<Page[]> {
    const { move, pacer, readSizer } = this;
    const { checkpoint } = this.events;
    await pacer.untilDue(0, checkpoint, this.memoryNeed);
    const count = pacer.sizeFrom(readSizer);
    const read = async (): Promise<Page[]> => {
      const pages = await walk.next(count);
      if (this.checksFieldTtls) await fanOutOver(pages, (page) => this.refuseFieldTtls(page));
      return pages;
    };
    const sizeOf = (pages: Page[]): number =>
      sum(pages.map(({ items }) => items.length / move.type.scanWidth));
    const timedRead = (): Promise<Page[]> => pacer.timed(readSizer, read, sizeOf, checkpoint);
    if (walk instanceof CursorWalk) return timedRead();
    return pacer.sendWhenItFits(walk.loadOfNext(count), checkpoint, timedRead);
  }

  /** Reads pages into a buffer, until that has enough for a round of writes. */
  private async gather(walk: Walk, into: CopyBuffer): Promise<void> {
    const { move, pacer } = this;
    const { scanWidth } = move.type;
    const enough = Math.min(move.target.shards * ELEMENTS_PER_SHARD, pacer.rate / 2);
    while (!walk.isDone && into.elements < enough && into.bytes < MAX_BUFFERED_BYTES) {
      for (const { items } of await this.nextPages(walk)) {
        for (let i = 0; i < items.length; i += scanWidth) {
          const field = items[i]!;
          const value = scanWidth === 2 ? items[i + 1]! : NO_BYTES;
          into.add(move.targetOf(field), field, value);
        }
      }
    }
  }

  /** Empties a buffer, which has all that comes before `position`, into the targets. Resolves to how many elements they lacked. */
  private async write(buffered: CopyBuffer, position: WalkPosition): Promise<number> {
    const { elements } = buffered;
    const waves = this.wavesOf(buffered);
    let missing = this.probesLeft > 0 ? await this.probe(waves) : 0;
    await fanOutOver(this.writeSizers, async (sizer) => {
      // Both loops draw on one generator. A failure in one ends the generator, and so the other loop too.
      for (const wave of waves) {
        const inserted = await this.send(wave, sizer);
        missing += inserted;
      }
    });
    this.events.onPosition(position, elements);
    return missing;
  }

  /**
   * Some services answer a write only once it is in their log. That wait must not pass for load and shrink the batches,
   * so the first waves, of one element each, measure it. Resolves to how many of their elements the targets lacked.
   */
  private async probe(waves: Generator<Wave>): Promise<number> {
    const [sizer] = this.writeSizers;
    let missing = 0;
    let quickestMs = MAX_FLOOR_MS;
    sizer.floorMs = MAX_FLOOR_MS;
    while (this.probesLeft > 0) {
      const next = waves.next();
      if (next.done) break;
      missing += await this.send(next.value, sizer, { isProbe: true });
      quickestMs = Math.min(quickestMs, sizer.lastMs);
      this.probesLeft--;
    }
    const hasProbed = this.probesLeft < PROBES;
    for (const each of this.writeSizers) each.floorMs = hasProbed ? quickestMs : 0;
    return missing;
  }

  /** Cuts a buffer into waves. Each is sized as it is made, by what the pacer has learned from those before it. */
  private *wavesOf(buffered: CopyBuffer): Generator<Wave> {
    const size = (): number => (this.probesLeft > 0 ? 1 : this.pacer.sizeFrom(this.writeSizers[0]));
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

  /** Resolves to how many of the wave's elements the targets lacked. */
  private async send(wave: Wave, sizer: BatchSizer, { isProbe = false } = {}): Promise<number> {
    const { move, pacer, events } = this;
    const elements = sum(wave.map((batch) => batch.fields.length));
    await pacer.untilDue(elements, events.checkpoint, this.memoryNeed);
    const sendAll = (): Promise<CopyResult[]> =>
      fanOutOver(wave, ({ shard, fields, values }) => move.copy(shard, fields, values));
    const cost = elements + wave.length * CALL_COST;
    const load = { elements: cost, bytes: sum(wave.map((batch) => batch.bytes)) };
    const results = await pacer.sendWhenItFits(load, events.checkpoint, () =>
      pacer.timed(sizer, sendAll, () => (isProbe ? 0 : cost), events.checkpoint),
    );

    const different = sum(results.map((result) => result.different));
    if (different > 0 && !move.manifest.cache) {
      throw this.stop(
        `verification found ${plural(different, move.type.elementNoun)} with another value in the new shards. Something else is writing to them.`,
      );
    }
    events.onElements(elements);
    return sum(results.map((result) => result.missing));
  }

  private stop(reason: string): KeyshardError {
    const { key } = this.move;
    return new KeyshardError(
      'MOVE_STOPPED',
      `The move of ${key.label} stopped: ${reason} Run ${key.command('abort')} to go back.`,
    );
  }
}
