import { wrongType } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { isRefusal } from '../protocol/move';
import { typeChecked } from '../protocol/resting-scripts';
import { recoverLostSwitch } from '../protocol/switching';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { joiningRuns } from '../redis/shared-runs';
import { slotOf } from '../redis/slots';
import { createSharded, type Creation } from './creation';
import { deleteIfEmpty } from './emptiness';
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

const creations = joiningRuns<void>();

/** A user's key, followed through its layouts. */
export class LiveKey {
  /** Without an `expected` type, any will do. `creation` is for a key that should be created sharded. */
  constructor(
    readonly connection: Connection,
    readonly name: Bytes,
    readonly expected?: CollectionType,
    private readonly givenCreation?: Creation,
  ) {}

  get creation(): Creation | undefined {
    return (
      (this.expected && rememberedCreation(this.connection, this.name, this.expected.name)) ??
      this.givenCreation
    );
  }

  /** Only a cluster needs it. */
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
    const attemptAt = (whereabouts: Whereabouts): Promise<Result> =>
      this.isOtherType(whereabouts)
        ? this.freeName().then(attemptAt)
        : attempt(whereabouts).catch((error: unknown) => {
            if (!isRefusal(error)) throw error;
            return this.afterRefusal(whereabouts, effect).then(attemptAt);
          });
    const whereabouts = options?.fresh ? NOT_LOADED : this.peek();
    if (whereabouts === NOT_LOADED) return this.reload().then(whereaboutsIn).then(attemptAt);
    return attemptAt(whereabouts);
  }

  isOtherType(whereabouts: Whereabouts): boolean {
    return (
      whereabouts !== null && this.expected !== undefined && whereabouts.manifest.type !== this.expected.name
    );
  }

  /** Where to try next. It rejects if the refusal was not for a change of layout. */
  async afterRefusal(refused: Whereabouts, effect: Effect): Promise<Whereabouts> {
    const { connection, name, expected } = this;
    const layout = await this.reload();
    const { key, stored, keyType } = layout;
    if (!restsOnPlain(layout.manifest)) {
      if (stored !== refused?.stored) return layout;
      if (await recoverLostSwitch(layout)) return whereaboutsIn(await this.reload());
      throw key.damaged('its shards are ahead of its manifest, as after a failover');
    }
    if (!expected || keyType === expected.name) return null;
    if (keyType !== 'none') throw wrongType(name, keyType, expected.noun);
    const { creation } = this;
    if (effect !== 'grow' || !creation) return null;
    await creations(connection, name, () => createSharded(key, expected, creation));
    return whereaboutsIn(await this.reload());
  }

  /** For a command that a fence would not refuse by itself. */
  sendIfPlain<Reply>(name: Keyword, args: readonly Arg[] = []): Promise<Reply> {
    const type = (this.expected?.name ?? '') as Bytes;
    return this.connection.run(typeChecked, this.slot, [this.name], [type, name, ...args]);
  }

  /** A sharded key that is empty stands in no other type's way. */
  private async freeName(): Promise<Whereabouts> {
    let whereabouts = whereaboutsIn(await this.reload());
    if (this.isOtherType(whereabouts)) whereabouts = whereaboutsIn(await deleteIfEmpty(whereabouts!.key));
    if (!this.isOtherType(whereabouts)) return whereabouts;
    throw wrongType(this.name, `sharded ${whereabouts!.manifest.type}`, this.expected!.noun);
  }
}
