import type { KeyshardError } from '../../errors';
import type { Pacer } from '../../pacing/pacer';
import type { Barrier } from '../../protocol/barrier';
import { untilSumsAgree } from '../../protocol/finish';
import type { Move } from '../../protocol/move';
import type { Bookmark } from '../../protocol/progress-record';
import { commit, STEPS_IN_FLIGHT } from '../../protocol/transitions';
import { tended } from '../../protocol/upkeep';
import { sum } from '../../quantities';
import { START } from '../../redis/cursor-walk';
import { mayHaveFieldTtls } from '../plan/field-ttls';
import { CopyPass } from './copy-pass';
import { lossOfMove } from './loss';
import type { Supervisor } from './supervisor';

const MAX_VERIFY_PASSES = 3;

function startOf(stage: Bookmark['stage']): Bookmark {
  return { stage, done: 0, position: { shard: 0, cursor: START } };
}

/**
 * Commits the move on a freshly loaded manifest, since the collector may have revised the manifest meanwhile. The
 * move's counts still hold if the manifest names the same move, and `frees` has not changed. Resolves to whether it
 * committed.
 */
export async function commitIfCurrent(move: Move): Promise<boolean> {
  const layout = await tended(move.key);
  const { manifest } = layout;
  if (manifest.phase !== 'copying' || manifest.drains) return false;
  const isSameMove = manifest.target.id === move.target.id && manifest.frees === move.manifest.frees;
  return isSameMove && commit(layout, manifest);
}

/**
 * Takes a move from copying to its commit: freeze, copy, verify, compare the sums. Resolves to what it lost, if anything.
 * `sizeAtStart` is given the number of elements that are frozen now, and answers how many there were at first.
 */
export async function copyForward(
  move: Move,
  barrier: Barrier,
  pacer: Pacer,
  supervisor: Supervisor,
  sizeAtStart: (frozen: number) => number,
): Promise<KeyshardError | undefined> {
  const { meter, checkpoint } = supervisor;
  await supervisor.takeOver();
  const frozen = await barrier.after(() => move.frozenLengths(STEPS_IN_FLIGHT));
  const atStart = sizeAtStart(sum(frozen));

  const pass = new CopyPass(move, frozen, await mayHaveFieldTtls(move.key, move.type), pacer, {
    checkpoint,
    onElements: (count) => meter.add(count),
    onPosition: (position, elements) => {
      const { stage, done } = supervisor.bookmark!;
      supervisor.bookmark = { stage, done: done + elements, position };
    },
  });
  const runFrom = (bookmark: Bookmark): Promise<number> => {
    supervisor.bookmark = bookmark;
    meter.begin(bookmark.stage, atStart, bookmark.done);
    return pass.run(bookmark.stage, bookmark.position);
  };

  const copyAndVerify = async (round: number): Promise<void> => {
    // Only the first round picks up where an earlier runner left off. A later one follows a loss, and starts afresh.
    const resumed = round === 1 ? supervisor.bookmark : undefined;
    const first = resumed ?? startOf('copy');
    const missing = await runFrom(first);
    // What one pass inserts is verified only by the next. In a cache, evictions could keep that going for ever.
    const maxPasses = move.manifest.cache ? 1 : MAX_VERIFY_PASSES;
    let needsVerifying = first.stage === 'copy' || missing > 0;
    for (let passes = 0; needsVerifying && passes < maxPasses; passes++) {
      needsVerifying = (await runFrom(startOf('verify'))) > 0;
    }
    await supervisor.untilSafeToCommit();
  };
  const countFrozen = async (): Promise<number> => sum(await move.frozenLengths(STEPS_IN_FLIGHT));
  const sums = await untilSumsAgree(move, barrier, copyAndVerify, countFrozen);

  const isCommitted = await commitIfCurrent(move);
  return isCommitted ? lossOfMove(move, atStart, sums) : undefined;
}
