import type { Common, Draining, Generation } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import { BatchSizer } from '../../pacing/batch-sizer';
import type { Checkpoint, Pacer } from '../../pacing/pacer';
import { WriteFloor } from '../../pacing/write-floor';
import type { CollectionType } from '../../protocol/collection-types';
import { type DrainStep, START_OF_DRAIN, takeStep } from '../../protocol/drain';
import { STEPS_IN_FLIGHT } from '../../protocol/transitions';
import { sum } from '../../quantities';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import { fanOutOver } from '../../redis/fan-out';
import type { Meter } from './meter';
import { needOfMove } from './pacing';
import { queueFor } from './wave-writer';

/** By default, Redis packs no collection that has more elements than this. */
const MOST_PACKED_ELEMENTS = 512;

/**
 * During an abort, the pacer reads the servers' health again after this many elements. No plan has made sure of room
 * for an abort, and it may fill a server between two of the pacer's usual readings.
 */
const ELEMENTS_PER_LOOK = 2000;

/** The runner's work in a move in place, either way round: it takes steps until the source is empty. */
export class DrainPass {
  constructor(
    private readonly layout: Layout,
    private readonly manifest: Common & Draining,
    private readonly type: CollectionType,
    private readonly pacer: Pacer,
  ) {}

  /** How many elements each end has. It is exact only while no step is being taken. */
  async count(): Promise<{ left: number; moved: number }> {
    const { source, target } = this.manifest;
    return { left: await this.lengthOf(source), moved: await this.lengthOf(target) };
  }

  /** Resolves to how many elements the key had when it began. */
  async run(meter: Meter, checkpoint: Checkpoint): Promise<number> {
    const { layout, manifest, type, pacer } = this;
    const isAbort = manifest.phase === 'reverting';
    const { left, moved } = await this.count();
    if (isAbort) meter.begin('revert', left);
    else meter.begin('move', left + moved, moved);

    const sizer = new BatchSizer(BATCH_ELEMENTS, queueFor(left, 'write'));
    const floor = new WriteFloor(left, [sizer]);
    let last: DrainStep = { position: START_OF_DRAIN, moved: 0, bytes: BATCH_BYTES };
    // Each step is counted against the rate in advance, by an estimate. This is how far the last step went past its
    // estimate, and it is counted with the next step.
    let overshoot = 0;
    // Redis scans a small shard in one go, so a step takes all of it, however little it was asked for.
    const perShard = Math.ceil(left / manifest.source.shards);
    const wholeShard = perShard <= MOST_PACKED_ELEMENTS ? perShard : 0;
    let sinceLook = 0;
    while (last.position.shard < manifest.source.shards) {
      const count = floor.isProbing ? 1 : pacer.sizeFrom(sizer);
      const expected = Math.max(count, wholeShard);
      await pacer.untilDue(expected + overshoot, checkpoint, needOfMove(manifest));
      const mayBeLarge = last.bytes >= BATCH_BYTES;
      const step = { from: last.position, count, mayBeLarge };
      const send = (): Promise<DrainStep> => takeStep(layout, manifest, type, step);
      // A value larger than a batch says nothing of the next step, and needs no room: it never leaves the script.
      const load = { elements: count, bytes: Math.min(last.bytes, BATCH_BYTES) };
      const timed = (): Promise<DrainStep> => pacer.timed(sizer, send, (taken) => taken.moved, checkpoint);
      last = await (manifest.cache ? timed() : pacer.sendWhenItFits(load, checkpoint, timed));
      overshoot = last.moved - expected;
      meter.add(last.moved);
      if (floor.isProbing) floor.noteProbe();
      sinceLook += last.moved;
      if (isAbort && sinceLook >= ELEMENTS_PER_LOOK) {
        pacer.lookAgain();
        sinceLook = 0;
      }
    }
    return left + moved;
  }

  private async lengthOf(generation: Generation): Promise<number> {
    const { connection, names } = this.layout.key;
    const lengthOfShard = (name: Bytes): Promise<number> =>
      connection.call(this.type.length, name).then(Number);
    return sum(await fanOutOver(names.dataKeys(generation), lengthOfShard, STEPS_IN_FLIGHT));
  }
}
