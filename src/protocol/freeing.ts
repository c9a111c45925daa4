import { type Common, type Copying, revise } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { CursorWalk, fieldsOf, type ReadPage } from '../redis/cursor-walk';
import { fanOutOver } from '../redis/fan-out';
import type { Barrier } from './barrier';
import type { Move } from './move';
import type { SourceSize, Tally } from './move-shards';
import { routedBatches } from './routes';
import { commit, STEPS_IN_FLIGHT } from './transitions';

// A move by a copy may *free* its source as it goes, so that it needs no room for a second copy. A field is freed only
// once its target has it, and the replicas have that. The move is over when every source is empty.

/** Carries the sources' elements over, and frees them. `sizes` says what each source has. */
export type PassOverSources = (sizes: readonly SourceSize[]) => Promise<void>;

/** Makes a copy that is under way free its source from now on. It resolves to false if the manifest has changed. */
export function beginFreeing(layout: Layout, manifest: Common & Copying): Promise<boolean> {
  const { source, target } = manifest;
  return layout.key.swap(layout, revise(manifest, { phase: 'copying', source, target, frees: true }));
}

/**
 * Repeats `pass` until the sources are empty. One pass is not enough, since a failover can bring back what it has
 * freed.
 */
export async function untilSourcesAreEmpty(
  move: Move,
  barrier: Barrier,
  pass: PassOverSources,
): Promise<{ sizes: SourceSize[]; tallies: Tally[] }> {
  for (;;) {
    const counts = await barrier.after(async () => ({
      sizes: await move.sourceSizes(STEPS_IN_FLIGHT),
      tallies: await move.tallies(STEPS_IN_FLIGHT),
    }));
    if (counts.sizes.every(({ length, touched }) => length === 0 && touched === 0)) return counts;
    await pass(counts.sizes);
  }
}

async function carryAndFree(move: Move, barrier: Barrier, fields: Bytes[]): Promise<void> {
  const carry = async (batch: Bytes[]): Promise<void> => move.settle(await move.answer(batch));
  const batches = routedBatches(move, fields);
  await barrier.after(() => fanOutOver(batches, carry, STEPS_IN_FLIGHT));
  await fanOutOver(batches, (batch) => move.free(move.sourceOf(batch[0]!), batch), STEPS_IN_FLIGHT);
}

/** Carries back, with no pacing, the fields that a scan of the revert's sources gives. */
async function sweep(move: Move, barrier: Barrier, width: number, read: ReadPage): Promise<void> {
  const walk = new CursorWalk(move.key.connection, move.source.shards, width, read);
  while (!walk.isDone) {
    const pages = await walk.next(BATCH_ELEMENTS);
    const fields = pages.flatMap(({ items }) => fieldsOf(items, width));
    if (fields.length > 0) await carryAndFree(move, barrier, fields);
  }
}

function sweepElements(move: Move, barrier: Barrier): Promise<void> {
  const { key, type } = move;
  return sweep(move, barrier, type.scanWidth, (shard, cursor, count, delivery) => {
    const { slot, name } = move.sourceData(shard);
    return key.connection.send(slot, type.scan, [name, cursor, 'COUNT', count], delivery);
  });
}

/**
 * Carries everything back from the target of an aborted move, and commits. The runner gives a paced `pass` for the
 * elements. A client gives none, since a client finishes a revert only for a key that is empty.
 */
export async function finishFreeingRevert(
  layout: Layout,
  move: Move,
  barrier: Barrier,
  pass: PassOverSources = () => sweepElements(move, barrier),
): Promise<{ isCommitted: boolean; tallies: Tally[] }> {
  const { tallies } = await untilSourcesAreEmpty(move, barrier, async (sizes) => {
    await pass(sizes);
    // The touched fields that are left are those that clients deleted.
    await sweep(move, barrier, 1, (shard, cursor, count, delivery) =>
      move.querySealed(shard, 'SSCAN', [cursor, 'COUNT', count], delivery),
    );
  });
  return { isCommitted: await commit(layout, move.manifest), tallies };
}
