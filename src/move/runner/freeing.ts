import type { KeyshardError } from '../../errors';
import { carriesFieldTtls } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import type { Pacer } from '../../pacing/pacer';
import type { Barrier } from '../../protocol/barrier';
import { finishFreeingRevert, untilSourcesAreEmpty } from '../../protocol/freeing';
import type { Move } from '../../protocol/move';
import { MoveReader } from '../../protocol/move-reader';
import type { SourceSize } from '../../protocol/move-shards';
import { STEPS_IN_FLIGHT } from '../../protocol/transitions';
import { sum } from '../../quantities';
import { commitIfCurrent } from './forward';
import { FreeingPass } from './freeing-pass';
import { lossOfAbort, lossOfMove } from './loss';
import type { Meter } from './meter';
import { needOfMove, type Pacing } from './pacing';
import type { Supervisor } from './supervisor';

// The runner's work in a move that frees its source. Each function resolves to what the move lost, if anything.

function lengthsOf(sizes: readonly SourceSize[]): number[] {
  return sizes.map(({ length }) => length);
}

/** How many elements a copy's sources held when the move began. */
function balanceOf(sizes: readonly SourceSize[]): number {
  return sum(sizes.map(({ balance }) => balance));
}

/** Takes the move to its commit. `sizeAtStart` is as for `copyForward`. */
export async function freeForward(
  move: Move,
  barrier: Barrier,
  pacer: Pacer,
  supervisor: Supervisor,
  sizeAtStart: (counted: number) => number,
): Promise<KeyshardError | undefined> {
  const { meter, checkpoint } = supervisor;
  await supervisor.takeOver();
  const atStart = sizeAtStart(balanceOf(await move.sourceSizes(STEPS_IN_FLIGHT)));
  const pass = new FreeingPass(move, barrier, { pacer, checkpoint, need: needOfMove(move.manifest) }, meter);
  const { sizes, tallies } = await untilSourcesAreEmpty(move, barrier, (left) => {
    const lengths = lengthsOf(left);
    meter.begin('move', atStart, Math.max(0, atStart - sum(lengths)));
    return pass.run(lengths);
  });
  await supervisor.untilSafeToCommit();
  const isCommitted = await commitIfCurrent(move);
  if (!isCommitted || carriesFieldTtls(move.manifest)) return undefined;
  return lossOfMove(move, atStart, { expected: balanceOf(sizes), tallies });
}

/** Takes the move's abort to its commit. `atStart` is the most elements that the key is known to have had. */
export async function freeBack(
  layout: Layout,
  move: Move,
  { barrier, pacing, meter }: { barrier: Barrier; pacing: Pacing; meter: Meter },
  atStart: number,
): Promise<KeyshardError | undefined> {
  const touchedBefore = sum((await move.sourceSizes(STEPS_IN_FLIGHT)).map(({ touched }) => touched));
  const lengthBefore = await new MoveReader(layout, move.manifest, move.type).length();
  const pass = new FreeingPass(move, barrier, pacing, meter);
  const { isCommitted, tallies } = await finishFreeingRevert(layout, move, barrier, (left) => {
    const lengths = lengthsOf(left);
    meter.begin('revert', sum(lengths));
    return pass.run(lengths);
  });
  if (!isCommitted || !move.manifest.cache || carriesFieldTtls(move.manifest)) return undefined;
  // A touched field may have been deleted by a client, so only a shortfall beyond the touched fields is a loss.
  const least = Math.max(atStart - touchedBefore, lengthBefore);
  return lossOfAbort(move, least, { expected: sum(tallies.map(({ touched }) => touched)), tallies });
}
