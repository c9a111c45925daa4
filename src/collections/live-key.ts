import { wrongType } from '../layout/kinds';
import { freshGeneration, restsOnPlain, revise } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { isRefusal } from '../protocol/move';
import { unlessFence, unlessOtherType } from '../protocol/resting-scripts';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { countRetry } from '../redis/counters';
import { joiningRuns } from '../redis/shared-runs';
import { relaying } from '../redis/script';
import { slotOf } from '../redis/slots';
import { createSharded, type Creation } from './creation';
import { makeWay } from './emptiness';
import {
  NOT_LOADED,
  type NotLoaded,
  peekLayout,
  reloadLayout,
  rememberedCreation,
  type Whereabouts,
  whereaboutsIn,
} from './layout-cache';
import type { Effect } from './placement';
import { recoverIfUnchanged } from './refused-layout';

const creations = joiningRuns<void>();

/** A layout for one read of a key that counts as absent. It has the reader's type, and shards that were never written. */
function withNoElements(layout: Layout, { name }: CollectionType): Layout {
  const phase = { phase: 'rest', home: freshGeneration(1) } as const;
  return { ...layout, manifest: revise(layout.manifest, phase, { type: name }) };
}

/** A user's key, followed through its layouts. */
export class LiveKey {
  /** Without an `expected` type, any will do. `creation` is for a key that should be created sharded. */
  constructor(
    readonly connection: Connection,
    readonly name: Bytes,
    readonly expected?: CollectionType,
    private readonly givenCreation?: Creation,
  ) {}

  /** How to make the key if a write finds it absent: as it was before it was deleted, or else as the caller asked. */
  get creation(): Creation | undefined {
    const { connection, name, expected } = this;
    const remembered = expected && rememberedCreation(connection, name, expected.name);
    return remembered ?? this.givenCreation;
  }

  /** The key's slot. Only a cluster needs it, so elsewhere it is not worked out. */
  get slot(): number {
    return this.connection.isCluster ? slotOf(this.name) : 0;
  }

  peek(calledAt?: number): Whereabouts | NotLoaded {
    return peekLayout(this.connection, this.name, calledAt);
  }

  reload(): Promise<Layout> {
    return reloadLayout(this.connection, this.name);
  }

  /** Runs `attempt` where the key is thought to be, and again each time that Redis refuses it. */
  follow<Result>(
    effect: Effect,
    attempt: (whereabouts: Whereabouts) => Promise<Result>,
    options?: { fresh: boolean },
  ): Promise<Result> {
    const attemptAt = (whereabouts: Whereabouts): Promise<Result> => {
      if (this.isOtherType(whereabouts)) return this.freeName(effect).then(attemptAt);
      return attempt(whereabouts).catch((error: unknown) => {
        if (!isRefusal(error)) throw error;
        return this.afterRefusal(whereabouts, effect).then(retryAt);
      });
    };
    const retryAt = (whereabouts: Whereabouts): Promise<Result> => {
      countRetry('layout');
      return attemptAt(whereabouts);
    };
    const whereabouts = options?.fresh ? NOT_LOADED : this.peek();
    if (whereabouts === NOT_LOADED) return this.reload().then(whereaboutsIn).then(attemptAt);
    return attemptAt(whereabouts);
  }

  /** Whether the key is sharded, and of another type than the caller expects. */
  isOtherType(whereabouts: Whereabouts): boolean {
    return (
      whereabouts !== null && this.expected !== undefined && whereabouts.manifest.type !== this.expected.name
    );
  }

  /**
   * Where to try next, after Redis has refused a call that went by the whereabouts `refused`. Rejects if no change of
   * layout explains the refusal.
   */
  async afterRefusal(refused: Whereabouts, effect: Effect): Promise<Whereabouts> {
    const { connection, name, expected } = this;
    const layout = await this.reload();
    const { key, keyType } = layout;
    if (await recoverIfUnchanged(layout, refused)) return whereaboutsIn(await this.reload());
    if (!restsOnPlain(layout.manifest)) return layout;
    if (!expected || keyType === expected.name) return null;
    if (keyType !== 'none') throw wrongType(name, keyType, expected.noun);

    // The key does not exist. If it is meant to be sharded, the write was refused so that it can be created here.
    const { creation } = this;
    if (effect !== 'grow' || !creation) return null;
    await creations(connection, name, () => createSharded(key, expected, creation));
    return whereaboutsIn(await this.reload());
  }

  /** Runs a command that Redis would accept on a fence, such as TTL, but rejects with a refusal if the key is sharded. */
  sendIfPlain<Reply>(name: Keyword, args: readonly Arg[] = []): Promise<Reply> {
    const { connection, slot, expected } = this;
    if (!expected) return connection.run(relaying(unlessFence, name), slot, [this.name], [name, ...args]);
    return connection.run(
      relaying(unlessOtherType, name),
      slot,
      [this.name],
      [expected.name as Bytes, name, ...args],
    );
  }

  /** For a sharded key of another type. If it is empty it is deleted, as Redis would have done; otherwise this rejects. */
  private async freeName(effect: Effect): Promise<Whereabouts> {
    let whereabouts = whereaboutsIn(await this.reload());
    if (this.isOtherType(whereabouts)) {
      const { layout, countsAsAbsent } = await makeWay(whereabouts!.key, { writes: effect !== 'read' });
      whereabouts = countsAsAbsent ? withNoElements(layout, this.expected!) : whereaboutsIn(layout);
    }
    if (!this.isOtherType(whereabouts)) return whereabouts;
    throw wrongType(this.name, `sharded ${whereabouts!.manifest.type}`, this.expected!.noun);
  }
}
