import { isUndoingACopy } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { unlessLocked } from '../pacing/lock';
import { Barrier } from '../protocol/barrier';
import type { CollectionType } from '../protocol/collection-types';
import { finishRevert } from '../protocol/finish';
import { Move } from '../protocol/move';
import { isReadOnlyError } from '../protocol/read-only';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { allEnded } from '../redis/fan-out';
import { joiningRuns, sharingNextRun } from '../redis/shared-runs';
import { assertCurrent } from './checks';
import type { Creation } from './creation';
import { deleteAfterLastRemoval } from './emptiness';
import { NOT_LOADED, type Whereabouts } from './layout-cache';
import { LiveKey } from './live-key';
import type { Effect, Placement } from './placement';
import { placementOf } from './placement-of';
import { Plain } from './plain';

/** One try at a call. If it rejects with a refusal, it is made again on the key's next placement. */
export type Attempt<Result> = (placement: Placement) => Promise<Result>;

const reverts = joiningRuns<void>();
const lengthCounts = sharingNextRun<number>();

/**
 * Makes an attempt, with a check that the key still has this layout. A write waits for the check to pass. A read goes
 * in the same round trip as the check.
 */
async function attemptIfCurrent<Result>(
  layout: Layout,
  effect: Effect,
  attempt: Attempt<Result>,
): Promise<Result> {
  const check = assertCurrent(layout);
  if (effect !== 'read') {
    await check;
    return attempt(placementOf(layout));
  }
  // Even if the check fails, this attempt must have ended before the next begins.
  const [, result] = await allEnded([check, attempt(placementOf(layout))]);
  return result;
}

/** A hash, set or sorted set, wherever its layout has it at the moment. */
export class Collection extends LiveKey {
  constructor(
    connection: Connection,
    name: Bytes,
    readonly type: CollectionType,
    creation?: Creation,
  ) {
    super(connection, name, type, creation);
  }

  placementIn(whereabouts: Whereabouts): Placement {
    const { connection, name, type } = this;
    return whereabouts
      ? placementOf(whereabouts)
      : new Plain(connection, type, name, this.creation !== undefined);
  }

  /** Makes `attempt` until it is not refused. With `fresh`, it starts by loading the layout. */
  run<Result>(effect: Effect, attempt: Attempt<Result>, options?: { fresh: boolean }): Promise<Result> {
    return this.follow(effect, (whereabouts) => attempt(this.placementIn(whereabouts)), options);
  }

  /** As `run`, for calls that visit every shard. */
  runWhole<Result>(effect: Effect, attempt: Attempt<Result>, options?: { fresh: boolean }): Promise<Result> {
    const attemptAt = (whereabouts: Whereabouts): Promise<Result> => {
      if (!whereabouts) return attempt(this.placementIn(whereabouts));
      if (isUndoingACopy(whereabouts.manifest)) return this.afterRevert(whereabouts, effect, attempt);
      return attemptIfCurrent(whereabouts, effect, attempt);
    };
    return this.follow(effect, attemptAt, options);
  }

  /** The number of elements. Counting visits every shard, so concurrent callers share one count. */
  length(): Promise<number> {
    const typeAndName = `${this.type.name} ${this.name}` as Bytes;
    const count = (): Promise<number> =>
      this.runWhole('read', (placement) => placement.countElements?.() ?? placement.length());
    return lengthCounts(this.connection, typeAndName, count);
  }

  /**
   * Deletes the key if it has a TTL and is now empty. Call it after removing elements by a placement's `send`. A
   * placement's `apply` sees to this itself.
   */
  async deleteAfterLastRemoval(): Promise<void> {
    const known = this.peek();
    if (known === null) return;
    await deleteAfterLastRemoval(known === NOT_LOADED ? await this.reload() : known);
  }

  /**
   * Finishes a revert, and then makes the call. Counting a key's elements during a revert costs about as much as
   * finishing the revert, and every call would pay that again. A replica cannot finish a revert, so a read there goes
   * ahead during the revert, at that cost.
   */
  private async afterRevert<Result>(
    layout: Layout,
    effect: Effect,
    attempt: Attempt<Result>,
  ): Promise<Result> {
    try {
      await reverts(this.connection, this.name, () => this.helpRevert(layout));
    } catch (error) {
      if (effect !== 'read' || !isReadOnlyError(error)) throw error;
      return attemptIfCurrent(layout, effect, attempt);
    }
    return this.runWhole(effect, attempt, { fresh: true });
  }

  /** Finishes the revert, unless another client is doing so: all would do the same work. */
  private async helpRevert({ key }: Layout): Promise<void> {
    await unlessLocked(this.connection, key.names.companion('reverter'), async () => {
      const layout = await this.reload();
      if (!isUndoingACopy(layout.manifest)) return;
      const barrier = new Barrier(key);
      try {
        await finishRevert(layout, new Move(layout, layout.manifest, this.type), barrier);
      } finally {
        barrier.close();
      }
    });
  }
}
