import type { ShardAddress } from '../layout/names';
import type { CollectionType } from '../protocol/collection-types';
import { type ShardCommand, wordFor } from '../protocol/lua';
import { writeIfPresent } from '../protocol/resting-scripts';
import type { Bytes } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import { slotOf } from '../redis/slots';
import { Shards } from './shards';

/** The user's own key. Its type is left for Redis to check. */
export class Plain extends Shards {
  readonly isPlain = true;
  readonly parts = 1;
  /** A cursor outlasts a split and a merge: in one server process, every table is walked in the same order. */
  readonly tag = 'plain';

  /** With `mustExist`, a write that would create the key is refused. */
  constructor(
    connection: Connection,
    type: CollectionType,
    private readonly name: Bytes,
    private readonly mustExist = false,
  ) {
    super(connection, type);
  }

  address(): ShardAddress {
    return { slot: this.connection.isCluster ? slotOf(this.name) : 0, data: this.name };
  }

  send<Reply>(
    _: number,
    command: ShardCommand,
    args: readonly Arg[] = [],
    grows = false,
    delivery?: Delivery,
  ): Promise<Reply> {
    const address = this.address();
    if (!grows || !this.mustExist) return this.sendTo(address, command, args, delivery);
    const script = writeIfPresent(this.type, command);
    return this.connection.run(script, address.slot, [this.name], [wordFor(command), ...args]);
  }
}
