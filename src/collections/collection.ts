import type { Layout } from '../layout/stored-key';
import { unlessLocked } from '../pacing/lock';
import { Barrier } from '../protocol/barrier';
import type { CollectionType } from '../protocol/collection-types';
import { finishRevert } from '../protocol/finish';
import { Move } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { joiningRuns, sharingNextRun } from '../redis/shared-runs';
import { assertCurrent } from './checks';
import type { Creation } from './creation';
import { deleteIfEmptied } from './emptiness';
import { NOT_LOADED, type Whereabouts } from './layout-cache';
import { LiveKey } from './live-key';
import type { Effect, Placement } from './placement';
import { placementOf } from './placement-of';
import { Plain } from './plain';

export type Attempt<Result> = (placement: Placement) => Promise<Result>;

const reverts = joiningRuns<void>();
const sweeps = sharingNextRun<number>();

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

  run<Result>(effect: Effect, attempt: Attempt<Result>, options?: { fresh: boolean }): Promise<Result> {
    return this.follow(effect, (whereabouts) => attempt(this.placementIn(whereabouts)), options);
  }

  /** For calls that visit every shard. They never see a revert: they finish it first. */
  runWhole<Result>(effect: Effect, attempt: Attempt<Result>, options?: { fresh: boolean }): Promise<Result> {
    const afterAnyRevert = (whereabouts: Whereabouts): Promise<Result> => {
      const placement = this.placementIn(whereabouts);
      if (!whereabouts) return attempt(placement);
      if (whereabouts.manifest.phase !== 'reverting') {
        const isCurrent = assertCurrent(whereabouts);
        if (effect !== 'read') return isCurrent.then(() => attempt(placement));
        // The attempt must have ended before the next begins.
        const request = attempt(placement);
        return Promise.allSettled([request, isCurrent]).then(() => isCurrent.then(() => request));
      }
      const revert = reverts(this.connection, this.name, () => this.helpRevert(whereabouts));
      return revert.then(() => this.runWhole(effect, attempt, { fresh: true }));
    };
    return this.follow(effect, afterAnyRevert, options);
  }

  /** It visits every shard, so concurrent callers share the visits. */
  length(): Promise<number> {
    const lane = `${this.type.name} ${this.name}` as Bytes;
    return sweeps(this.connection, lane, () => this.runWhole('read', (placement) => placement.length()));
  }

  /** After removals that went past `apply`. */
  async deleteIfEmptied(): Promise<void> {
    const known = this.peek();
    if (known === null) return;
    await deleteIfEmptied(known === NOT_LOADED ? await this.reload() : known);
  }

  /** One client at a time, since all would do the same work. */
  private async helpRevert({ key }: Layout): Promise<void> {
    await unlessLocked(this.connection, key.names.companion('reverter'), async () => {
      const layout = await this.reload();
      if (layout.manifest.phase !== 'reverting') return;
      const barrier = new Barrier(key);
      await finishRevert(layout, new Move(layout, layout.manifest, this.type), barrier).finally(() =>
        barrier.close(),
      );
    });
  }
}
