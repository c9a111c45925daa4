import type { Generation, Transfer } from '../layout/manifest';
import type { ShardAddress } from '../layout/names';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import { ignoreIfReadOnly } from '../protocol/read-only';
import { repeatIfLost, unconfirmedInto } from '../protocol/shard-transfer';
import { closeShard } from '../protocol/transitions';
import { inBatchesByCount } from '../redis/batches';
import type { Arg, Delivery } from '../redis/command';
import { fanOutOver } from '../redis/fan-out';
import { rethrow } from '../redis/failures';
import type { Effect } from './placement';
import { sendToShard, Shards } from './shards';

/** The shards of a sharded key that is at rest, or whose move is closing. `Sharded` adds the calls on fields. */
export class HomeShards extends Shards {
  readonly isPlain = false;
  readonly parts: number;
  readonly tag: string;
  private readonly addresses: ShardAddress[] = [];
  /** The rename that brought the shards here, while a failover could still lose it. */
  private readonly arrival: Transfer | undefined;

  constructor(
    protected readonly layout: Layout,
    protected readonly home: Generation,
    type: CollectionType,
  ) {
    super(layout.key.connection, type);
    this.parts = home.shards;
    this.tag = `s${home.id}`;
    this.arrival = unconfirmedInto(layout.manifest, home);
  }

  address(shard: number): ShardAddress {
    this.addresses[shard] ??= this.layout.key.names.shard(this.home, shard);
    return this.addresses[shard];
  }

  override send<Reply>(shard: number, command: ShardCommand, args: readonly Arg[] = []): Promise<Reply> {
    const send = (): Promise<Reply> => sendToShard(this, shard, command, args);
    return this.prepare(shard, 'shrink')?.then(send) ?? send();
  }

  override query<Reply>(
    shard: number,
    command: ShardCommand,
    args: Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const send = (): Promise<Reply> => sendToShard(this, shard, command, args, delivery);
    return this.prepare(shard, 'read')?.then(send) ?? send();
  }

  /**
   * If the shards are together, one EXISTS covers a whole batch of them, which matters to a waiting pop that keeps
   * looking. EXISTS counts a shard's fence too, so if it finds any key the lengths decide.
   */
  protected override async hasNoElements(): Promise<boolean> {
    const { connection, layout, home } = this;
    if (!home.together) return super.hasNoElements();
    const batches = inBatchesByCount(layout.key.names.dataKeys(home));
    const counts = await fanOutOver(batches, (names) =>
      connection.send(layout.key.names.slot, 'EXISTS', names),
    );
    return counts.every((count) => Number(count) === 0) || super.hasNoElements();
  }

  /**
   * Makes a shard ready for native commands, just after a move or a rename. Undefined if it is ready.
   *
   * A replica cannot close a shard. A read goes on regardless, since a shard has all its data before it is closed. On a
   * primary a read takes the same steps as a write, down to the number of promises, so that neither overtakes the
   * other.
   */
  protected prepare(shard: number, effect: Effect): Promise<unknown> | undefined {
    const { key, manifest } = this.layout;
    if (manifest.phase !== 'rest') {
      return closeShard(key, this.home, shard).catch(effect === 'read' ? ignoreIfReadOnly : rethrow);
    }
    return this.arrival && repeatIfLost(this.connection, this.arrival, shard);
  }
}
