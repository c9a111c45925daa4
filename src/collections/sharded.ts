import { type Generation, generationsInUse } from '../layout/manifest';
import type { ShardAddress } from '../layout/names';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { setShardHorizon } from '../protocol/horizon';
import { type ShardCommand, wordFor } from '../protocol/lua';
import { promisesGates } from '../protocol/missing-shards';
import { horizonArgs, staleLayout } from '../protocol/move';
import {
  dropStray,
  growBeforeHorizon,
  restoreHorizon,
  shrinkBeforeHorizon,
} from '../protocol/resting-scripts';
import { closeShard } from '../protocol/transitions';
import type { Bytes } from '../redis/bytes';
import type { Arg, Trace } from '../redis/command';
import { outcomeUnknown } from '../redis/failures';
import { type Piece, scriptPiece } from '../redis/script';
import { assertPassed, type Check, TickChecks, type Verdict } from './checks';
import { deleteIfEmptied } from './emptiness';
import { foundElement } from './found-element';
import { LEASE_MS, reloadLayout } from './layout-cache';
import type { Effect, FieldCommand } from './placement';
import { Shards } from './shards';

/** After a read that found nothing, this many more send their check along instead of after. */
const READS_AFTER_A_MISS = 8;
const WELL_FILLED = 32;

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
  /** With a TTL: the last write found its element in a well-filled shard, so the next will hardly create that shard. */
  private readonly isSteady: boolean[] = [];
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
  }

  address(shard: number): ShardAddress {
    return (this.addresses[shard] ??= this.layout.key.names.shard(this.home, shard));
  }

  send<Reply>(
    shard: number,
    command: ShardCommand,
    args: readonly Arg[] = [],
    _?: boolean,
    trace?: Trace,
  ): Promise<Reply> {
    const { key, manifest } = this.layout;
    if (manifest.phase === 'rest') return this.sendTo(this.address(shard), command, args, trace);
    return closeShard(key, manifest, this.home, shard).then(() =>
      this.sendTo(this.address(shard), command, args, trace),
    );
  }

  override apply<Reply>(
    command: FieldCommand,
    fields: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Reply> {
    const { key, manifest } = this.layout;
    const shard = this.routeOf(fields[0]!);
    if (manifest.phase === 'rest') return this.applyAtRest(shard, command, args);
    const check = this.checks.ofKey();
    return Promise.all([closeShard(key, manifest, this.home, shard), check.request]).then(() => {
      assertPassed(check);
      return this.applyAtRest(shard, command, args);
    });
  }

  override async stage(
    command: FieldCommand,
    fields: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Piece> {
    const { key, manifest } = this.layout;
    const shard = this.routeOf(fields[0]!);
    if (manifest.phase !== 'rest') await closeShard(key, manifest, this.home, shard);
    if (command.effect !== 'grow' || manifest.horizon.at === null) return super.stage(command, fields, args);
    const { data, gate } = key.names.shardKeys(this.home, shard);
    const piece = scriptPiece(growBeforeHorizon(this.type), [data, gate], [wordFor(command.name), ...args]);
    return { ...piece, replyFrom: (reply) => (reply as unknown[])[0] };
  }

  private applyAtRest<Reply>(
    shard: number,
    { name, effect }: FieldCommand,
    args: readonly Arg[],
  ): Promise<Reply> {
    if (effect === 'read') return this.read(shard, name, args);
    const hasTtl = this.layout.manifest.horizon.at !== null;
    if (hasTtl && (effect === 'shrink' || !this.isSteady[shard]))
      return this.writeBeforeHorizon(shard, name, effect, args);
    const check = this.checks.ofShard(this.home, shard);
    const { socketsSeen } = this.connection;
    const onReply = (reply: Reply): Reply | Promise<Reply> => {
      // A write that was sent again may have found what its first copy made.
      if (hasTtl && (socketsSeen !== this.connection.socketsSeen || !foundElement(name, args, reply)))
        this.restoreHorizon(shard);
      return check.verdict === 'current' ? reply : this.confirm(shard, check, effect).then(() => reply);
    };
    return this.sendTo(this.address(shard), name, args, { onReply });
  }

  /** A write without a script may have created the shard. This leaves ahead of whatever its caller does next. */
  private restoreHorizon(shard: number): void {
    const { slot, data, gate } = this.layout.key.names.shardKeys(this.home, shard);
    this.isSteady[shard] = false;
    this.connection.run(restoreHorizon, slot, [data, gate]).catch(() => undefined);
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
    return this.sendTo(this.address(shard), name, args, { onReply });
  }

  private async writeBeforeHorizon<Reply>(
    shard: number,
    name: ShardCommand,
    effect: Effect,
    args: readonly Arg[],
  ): Promise<Reply> {
    const { connection, layout } = this;
    const { slot, data } = this.address(shard);
    // On a cluster the script itself looks at the gate.
    const check = connection.client.isCluster ? undefined : this.checks.ofKey();
    const script = (effect === 'grow' ? growBeforeHorizon : shrinkBeforeHorizon)(this.type, name);
    const [reply, hasGate, length] = await connection.run<[Reply, number, number]>(
      script,
      slot,
      [data, `${data}:gate` as Bytes],
      [wordFor(name), ...args],
    );
    this.isSteady[shard] =
      Number(hasGate) === 1 && Number(length) >= WELL_FILLED && foundElement(name, args, reply);
    if (check && check.verdict !== 'current') await this.confirm(shard, check, effect);
    else if (!Number(hasGate)) await this.settleDoubt(shard, 'changed', effect);
    if (effect === 'shrink' && Number(length) === 0 && !isMiss(reply)) await deleteIfEmptied(layout, this);
    return reply;
  }

  private async confirm(shard: number, check: Check, effect: Effect): Promise<void> {
    await check.request;
    if (check.verdict !== 'current') await this.settleDoubt(shard, check.verdict!, effect);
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
      const { horizon } = layout.manifest;
      if (!connection.client.isCluster && horizon.at === null) return;
      // A cluster is flushed node by node, so a gate that is missing is made only once the key has outlasted that.
      const isTooSoon = performance.now() - (this.firstDoubtAt ??= performance.now()) < LEASE_MS;
      // A gate that the key did have is the only sign of a lost shard, so that is left to `repair`.
      const leavesMissingGate = isTooSoon || promisesGates(layout.manifest);
      const args = [...horizonArgs(layout.manifest), Number(leavesMissingGate)];
      // Should this fail, the next call tries again.
      await setShardHorizon(key, home, shard, args).catch(() => undefined);
      if (effect === 'shrink' && horizon.at !== null) await deleteIfEmptied(layout, this);
      return;
    }
    const { slot, data, gate } = key.names.shardKeys(home, shard);
    const isKept = isInUse(layout) || layout.unfinished !== undefined;
    const cameInTime =
      !isKept && effect !== 'read' && Number(await connection.run(dropStray, slot, [data, gate])) === 1;
    if (verdict === 'gone' || !cameInTime) throw staleLayout();
  }
}
