import { KeyshardError } from '../../errors';
import { BatchSizer } from '../../pacing/batch-sizer';
import { type Checkpoint, type Pacer, SCRAP_ELEMENTS } from '../../pacing/pacer';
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
import { fanOutOver } from '../../redis/fan-out';
import { anyFieldTtl, FIELD_TTL_REMEDY } from '../plan/field-ttls';
import { BoundedWalk } from './bounded-walk';
import { type Batch, CopyBuffer } from './copy-buffer';

// A page scatters over all target shards, so pages are buffered until each shard has a batch worth sending.
const ELEMENTS_PER_SHARD = 200;
const MAX_BUFFERED_BYTES = 32_000_000;
/** A script call costs about as much as this many elements. */
const CALL_COST = 8;
const PROBES = 5;
const WORTH_PROBING = 2000;
/** A longer wait for one element is a stall. */
const MAX_FLOOR_MS = 30;

export interface PassEvents {
  readonly checkpoint: Checkpoint;
  onElements(count: number): void;
  /** All that comes before `position` has reached its target. */
  onPosition(position: WalkPosition, elements: number): void;
}

/** Reads the frozen sources, inserts what the targets lack and compares the rest. */
export class CopyPass {
  private readonly rounds: [CopyBuffer, CopyBuffer];
  private probesLeft = 0;
  /** Verifying adds next to nothing, so it goes on when the copy has left the server nearly full. */
  private addsData = true;
  private readonly readSizer: BatchSizer;
  /** Two, so that one wave is made ready while Redis works on the other. */
  private readonly writeSizers: BatchSizer[];

  constructor(
    private readonly move: Move,
    private readonly frozenLengths: readonly number[],
    private readonly checksFieldTtls: boolean,
    private readonly pacer: Pacer,
    private readonly events: PassEvents,
  ) {
    const sizerOf = (lane: BatchSizer['lane']): BatchSizer =>
      new BatchSizer(2 * BATCH_ELEMENTS, sum(frozenLengths) < SCRAP_ELEMENTS ? 'scraps' : lane);
    [this.readSizer, this.writeSizers] = [sizerOf('read'), [sizerOf('write'), sizerOf('second write')]];
    this.rounds = [new CopyBuffer(move.target.shards), new CopyBuffer(move.target.shards)];
  }

  /** Resolves to the number of elements that were missing. */
  async run(stage: Bookmark['stage'], from?: WalkPosition): Promise<number> {
    const { key, source, type } = this.move;
    const read: ReadPage = (...page) => this.readPage(...page);
    const walk = (await isEvicting(key.connection))
      ? new BoundedWalk(this.move, from)
      : new CursorWalk(key.connection, source.shards, type.scanWidth, read, { from });
    this.addsData = stage === 'copy';
    let missing = 0;
    this.probesLeft = sum(this.frozenLengths) > WORTH_PROBING ? PROBES : 0;
    const write = async (buffered: CopyBuffer, position: WalkPosition): Promise<void> => {
      const { elements } = buffered;
      const waves = this.wavesOf(buffered);
      if (this.probesLeft > 0) missing += await this.probe(waves);
      await fanOutOver(this.writeSizers, async (sizer) => {
        // A failure ends the generator, and so the other loop too.
        for (const wave of waves) {
          const inserted = await this.send(wave, sizer);
          missing += inserted;
        }
      });
      this.events.onPosition(position, elements);
    };
    // The next round is read while this one is written, so that Redis and this process work at the same time.
    let [full, empty] = this.rounds;
    for (await this.gather(walk, full); !walk.isDone; [full, empty] = [empty, full]) {
      const steps = [write(full, walk.position), this.gather(walk, empty)];
      await Promise.allSettled(steps);
      await Promise.all(steps);
    }
    await write(full, walk.position);
    return missing;
  }

  /** Unguarded: if the move has ended meanwhile, the targets refuse and the sums are never compared. */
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

  /** Waits for its turn, and for room where a reply could make Redis evict keys. */
  private async nextPages(walk: CursorWalk | BoundedWalk): Promise<Page[]> {
    const { move, pacer, readSizer } = this;
    const { checkpoint } = this.events;
    await pacer.turn(0, checkpoint, this.addsData);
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
    return pacer.withRoom(walk.loadOfNext(count), checkpoint, timedRead);
  }

  private async gather(walk: CursorWalk | BoundedWalk, into: CopyBuffer): Promise<void> {
    const { move, pacer } = this;
    const { scanWidth } = move.type;
    const enough = Math.min(move.target.shards * ELEMENTS_PER_SHARD, pacer.rate / 2);
    while (!walk.isDone && into.elements < enough && into.bytes < MAX_BUFFERED_BYTES) {
      for (const { items } of await this.nextPages(walk)) {
        for (let i = 0; i < items.length; i += scanWidth) {
          into.add(move.targetOf(items[i]!), items[i]!, scanWidth === 2 ? items[i + 1]! : NO_BYTES);
        }
      }
    }
  }

  /** Some services answer a write only once it is in their log. Single elements show how long that takes. */
  private async probe(waves: Generator<Batch[]>): Promise<number> {
    const [sizer] = this.writeSizers as [BatchSizer];
    let [missing, quickest] = [0, MAX_FLOOR_MS];
    sizer.floorMs = MAX_FLOOR_MS;
    for (let wave; this.probesLeft > 0 && !(wave = waves.next()).done; this.probesLeft--) {
      missing += await this.send(wave.value, sizer, true);
      quickest = Math.min(quickest, sizer.lastMs);
    }
    for (const each of this.writeSizers) each.floorMs = this.probesLeft === PROBES ? 0 : quickest;
    return missing;
  }

  /** A wave is the batches that are sent together: about a millisecond of work, in one script or many. */
  private *wavesOf(buffered: CopyBuffer): Generator<Batch[]> {
    const size = (): number => (this.probesLeft > 0 ? 1 : this.pacer.sizeFrom(this.writeSizers[0]!));
    let wave: Batch[] = [];
    let [cost, bytes] = [0, 0];
    for (const batch of buffered.drain(() => Math.min(size(), BATCH_ELEMENTS))) {
      if (wave.length > 0 && (cost + batch.fields.length > size() || bytes + batch.bytes > BATCH_BYTES)) {
        yield wave;
        [wave, cost, bytes] = [[], 0, 0];
      }
      wave.push(batch);
      cost += batch.fields.length + CALL_COST;
      bytes += batch.bytes;
    }
    if (wave.length > 0) yield wave;
  }

  private async send(wave: Batch[], sizer: BatchSizer, isProbe = false): Promise<number> {
    const { move, pacer, events } = this;
    const elements = sum(wave.map((batch) => batch.fields.length));
    await pacer.turn(elements, events.checkpoint, this.addsData);
    const sendAll = (): Promise<CopyResult[]> =>
      fanOutOver(wave, ({ shard, fields, values }) => move.copy(shard, fields, values));
    const cost = elements + wave.length * CALL_COST;
    const load = { elements: cost, bytes: sum(wave.map((batch) => batch.bytes)) };
    const results = await pacer.withRoom(load, events.checkpoint, () =>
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
