import { type Generation, generationsInUse, type Transfer } from '../layout/manifest';
import type { ShardAddress } from '../layout/names';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { liveMark, markGate } from '../protocol/gates';
import type { ShardCommand } from '../protocol/lua';
import { promisesGates } from '../protocol/missing-shards';
import { staleLayout } from '../protocol/move';
import { dropStray } from '../protocol/resting-scripts';
import { repeatIfLost, unconfirmedInto } from '../protocol/shard-transfer';
import { closeShard } from '../protocol/transitions';
import type { Bytes } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import { outcomeUnknown } from '../redis/failures';
import type { Piece } from '../redis/script';
import { assertPassed, type Check, TickChecks, type Verdict } from './checks';
import { deleteIfEmptied } from './emptiness';
import { LEASE_MS, reloadLayout } from './layout-cache';
import type { Effect, FieldCommand } from './placement';
import { Shards } from './shards';

/** After a read that found nothing, this many more send their check along instead of after. */
const READS_AFTER_A_MISS = 8;

function isMiss(reply: unknown): boolean {
  return reply === null || reply === 0 || reply === '0' || (Array.isArray(reply) && reply.every(isMiss));
}

/** A generation that is at rest, or closing. */
export class Sharded extends Shards {
  readonly isPlain = false;
  readonly parts: number;
  readonly tag: string;
  private readonly addresses: ShardAddress[] = [];
  private readonly checks: TickChecks;
  /** The rename that brought the shards here, while a failover could still lose it. */
  private readonly arrival: Transfer | undefined;
  private missesExpected = 0;
  private firstDoubtAt: number | undefined;

  constructor(
    private readonly layout: Layout,
    private readonly home: Generation,
    type: CollectionType,
  ) {
    super(layout.key.connection, type);
    this.parts = home.shards;
    this.tag = `s${home.id}`;
    this.checks = new TickChecks(layout);
    this.arrival = unconfirmedInto(layout.manifest, home);
  }

  address(shard: number): ShardAddress {
    return (this.addresses[shard] ??= this.layout.key.names.shard(this.home, shard));
  }

  send<Reply>(
    shard: number,
    command: ShardCommand,
    args: readonly Arg[] = [],
    _?: boolean,
    delivery?: Delivery,
  ): Promise<Reply> {
    const send = (): Promise<Reply> => this.sendTo(this.address(shard), command, args, delivery);
    return this.prepare(shard)?.then(send) ?? send();
  }

  override apply<Reply>(
    command: FieldCommand,
    fields: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Reply> {
    const shard = this.routeOf(fields[0]!);
    const preparing = this.prepare(shard);
    if (!preparing) return this.applyAtRest(shard, command, args);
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
    await this.prepare(this.routeOf(fields[0]!));
    return super.stage(command, fields, args);
  }

  /** What must come before a native command on a shard, just after a move or a rename. Undefined if nothing must. */
  private prepare(shard: number): Promise<unknown> | undefined {
    const { key, manifest } = this.layout;
    if (manifest.phase !== 'rest') return closeShard(key, this.home, shard);
    return this.arrival && repeatIfLost(this.connection, this.arrival, shard);
  }

  private applyAtRest<Reply>(
    shard: number,
    { name, effect }: FieldCommand,
    args: readonly Arg[],
  ): Promise<Reply> {
    if (effect === 'read') return this.read(shard, name, args);
    const check = this.checks.ofShard(this.home, shard);
    const onReply = (reply: Reply): Reply | Promise<Reply> =>
      check.verdict === 'current' ? reply : this.confirm(shard, check, effect).then(() => reply);
    const request = this.sendTo<Reply>(this.address(shard), name, args).then(onReply);
    return effect === 'shrink' ? this.afterRemoval(shard, request) : request;
  }

  /** Redis deletes a key that is emptied, and its TTL with it. Only a removal that empties its shard can do that. */
  private async afterRemoval<Reply>(shard: number, removal: Promise<Reply>): Promise<Reply> {
    const { slot, data } = this.address(shard);
    const shardsLeft = this.connection.send<number>(slot, 'EXISTS', [data]).catch(() => 0);
    const reply = await removal;
    if (!isMiss(reply) && Number(await shardsLeft) === 0) await deleteIfEmptied(this.layout);
    return reply;
  }

  /** A read that finds something needs no check: a flush leaves nothing to find. */
  private read<Reply>(shard: number, name: ShardCommand, args: readonly Arg[]): Promise<Reply> {
    const early = this.missesExpected-- > 0 ? this.checks.ofShard(this.home, shard) : undefined;
    const onReply = (reply: Reply): Reply | Promise<Reply> => {
      if (!isMiss(reply)) return reply;
      this.missesExpected = READS_AFTER_A_MISS;
      const check = early ?? this.checks.ofShard(this.home, shard);
      return check.verdict === 'current' ? reply : this.confirm(shard, check, 'read').then(() => reply);
    };
    return this.sendTo<Reply>(this.address(shard), name, args).then(onReply);
  }

  private async confirm(shard: number, check: Check, effect: Effect): Promise<void> {
    await check.request;
    if (check.verdict !== 'current') await this.settleDoubt(shard, check.verdict!, effect);
  }

  /** Whether a gate that is missing should be made: in a cache, and for a key that an earlier release left without. */
  private needsGate({ manifest }: Layout): boolean {
    if (!this.connection.isCluster || promisesGates(manifest) || typeof manifest.horizon.at === 'number') {
      return false;
    }
    // A cluster is flushed node by node, so the key must have outlasted that.
    this.firstDoubtAt ??= performance.now();
    return performance.now() - this.firstDoubtAt >= LEASE_MS;
  }

  /** For a command that its shard took, though the check did not pass. It rejects with a refusal if that does not count. */
  private async settleDoubt(shard: number, verdict: Verdict, effect: Effect): Promise<void> {
    const { connection, home } = this;
    const { key } = this.layout;
    const reload = (): Promise<Layout> =>
      reloadLayout(connection, key.name).catch((error: unknown) =>
        Promise.reject(effect === 'read' ? error : outcomeUnknown(key.name, error)),
      );
    const isInUse = ({ manifest }: Layout): boolean =>
      generationsInUse(manifest).some(({ id }) => id === home.id);
    const layout = await reload();
    if (verdict === 'changed' && isInUse(layout)) {
      // Should this fail, the next call tries again.
      if (this.needsGate(layout)) {
        await markGate(key, home, shard, liveMark(layout.manifest)).catch(() => undefined);
      }
      return;
    }
    const { slot, data, gate } = key.names.shardKeys(home, shard);
    const isKept = isInUse(layout) || layout.unfinished !== undefined;
    const cameInTime =
      !isKept && effect !== 'read' && Number(await connection.run(dropStray, slot, [data, gate])) === 1;
    if (verdict === 'gone' || !cameInTime) throw staleLayout();
  }
}
