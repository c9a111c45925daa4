import { generationsInUse, isMoving } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { liveMark, markGate } from '../protocol/gates';
import { promisesGates } from '../protocol/missing-shards';
import { staleLayout } from '../protocol/move';
import { dropStray } from '../protocol/resting-scripts';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import { outcomeUnknown } from '../redis/failures';
import type { Piece } from '../redis/script';
import { assertPassed, type Check, TickChecks } from './checks';
import { deleteAfterLastRemoval, deletingIfExpiredAway } from './emptiness';
import { HomeShards } from './home-shards';
import { LEASE_MS, reloadLayout } from './layout-cache';
import type { Effect, FieldCommand } from './placement';
import { sendToShard } from './shards';

/** Whether a reply is what a shard that does not exist would give. */
function isMiss(reply: unknown): boolean {
  return reply === null || reply === 0 || reply === '0' || (Array.isArray(reply) && reply.every(isMiss));
}

/** A sharded key that is at rest, or whose move is closing. Calls on fields are native commands, with a check beside them. */
export class Sharded extends HomeShards {
  private readonly checks = new TickChecks(this.layout);
  private firstMissedGateAt: number | undefined;

  override apply<Reply>(
    command: FieldCommand,
    fields: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Reply> {
    const shard = this.routeOf(fields[0]!);
    const preparing = this.prepareFor(shard, command.effect);
    if (!preparing) return this.connection.inOneWrite(() => this.applyAtRest(shard, command, args));
    const check = this.checks.ofKey();
    return Promise.all([preparing, check.request]).then(() => {
      assertPassed(check);
      return this.applyAtRest(shard, command, args);
    });
  }

  override async stage(
    command: FieldCommand,
    fields: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Piece> {
    await this.prepareFor(this.routeOf(fields[0]!), command.effect);
    return super.stage(command, fields, args);
  }

  private prepareFor(shard: number, effect: Effect): Promise<unknown> | undefined {
    const deleting = deletingIfExpiredAway(this.layout, effect);
    return deleting ? deleting.then(() => this.prepare(shard, effect)) : this.prepare(shard, effect);
  }

  private applyAtRest<Reply>(
    shard: number,
    { name, effect }: FieldCommand,
    args: readonly Arg[],
  ): Promise<Reply> {
    const check = this.checks.ofShard(this.home, shard);
    const request = sendToShard<Reply>(this, shard, name, args).then((reply) =>
      check.verdict === 'current' ? reply : this.confirm(shard, check, effect, reply),
    );
    return effect === 'shrink' ? this.afterRemoval(shard, request) : request;
  }

  /**
   * Waits for a removal, and then deletes the key if it has a TTL and is empty, as Redis would. The key can have been
   * emptied only if the removal emptied its own shard, so an EXISTS on that shard goes with it.
   */
  private async afterRemoval<Reply>(shard: number, removal: Promise<Reply>): Promise<Reply> {
    const { slot, data } = this.address(shard);
    const shardExists = this.connection.send<number>(slot, 'EXISTS', [data]).catch(() => 0);
    const reply = await removal;
    if (!isMiss(reply) && Number(await shardExists) === 0) await deleteAfterLastRemoval(this.layout);
    return reply;
  }

  /**
   * Decides whether a shard's `reply` stands, when the check beside the command has not passed, or not yet. Resolves to
   * the reply if it does. Otherwise it rejects with a refusal, so that the command is repeated.
   */
  private async confirm<Reply>(shard: number, check: Check, effect: Effect, reply: Reply): Promise<Reply> {
    await check.request;
    if (check.verdict === 'current') return reply;

    const layout = await this.reloadAfter(effect);
    const isInUse = generationsInUse(layout.manifest).some(({ id }) => id === this.home.id);
    if (check.verdict === 'changed' && isInUse) {
      if (effect === 'read' && this.isStillBeingFilled(layout)) throw staleLayout();
      await this.mendGate(shard, layout);
      return reply;
    }
    // A stray shard is one that the manifest does not name, and will not name once its unfinished work is done.
    const isStray = !isInUse && layout.unfinished === undefined;
    const cameInTime = isStray && effect !== 'read' && (await this.dropIfStray(shard));
    if (check.verdict === 'gone' || !cameInTime) throw staleLayout();
    return reply;
  }

  /**
   * Reloads the layout after a command. If that fails after a write, the write's outcome is unknown: only the layout
   * says whether the shard that took it is still in use.
   */
  private async reloadAfter(effect: Effect): Promise<Layout> {
    const { name } = this.layout.key;
    try {
      return await reloadLayout(this.connection, name);
    } catch (error) {
      throw effect === 'read' ? error : outcomeUnknown(name, error);
    }
  }

  /**
   * Whether the move to these shards is still under way in the given layout. A client that reconnects may reach a
   * replica that is further behind than the server it left.
   */
  private isStillBeingFilled({ manifest }: Layout): boolean {
    return isMoving(manifest) && manifest.target.id === this.home.id;
  }

  /**
   * Removes a shard that only late writes can have made. Resolves to true if the shard was instead fenced after the
   * write: the write then came in time, and went wherever the key's data did.
   */
  private async dropIfStray(shard: number): Promise<boolean> {
    const { slot, data, gate } = this.layout.key.names.shardKeys(this.home, shard);
    return Number(await this.connection.run(dropStray, slot, [data, gate])) === 1;
  }

  /** Makes a shard's gate if it may lack one without being damaged: in a cache, and in some keys of earlier releases. */
  private async mendGate(shard: number, { key, manifest }: Layout): Promise<void> {
    const shardsHaveTtl = typeof manifest.horizon.at === 'number';
    if (!this.connection.isCluster || promisesGates(manifest) || shardsHaveTtl) return;
    // A cluster is flushed node by node, so a missing gate may mean that the key is about to go too. The gate is made
    // only once the key has outlasted it for a while.
    this.firstMissedGateAt ??= performance.now();
    if (performance.now() - this.firstMissedGateAt < LEASE_MS) return;
    // Should this fail, the next call tries again.
    await markGate(key, this.home, shard, liveMark(manifest)).catch(() => undefined);
  }
}
