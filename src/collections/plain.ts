import type { ShardAddress } from '../layout/names';
import type { CollectionType } from '../protocol/collection-types';
import { wordFor } from '../protocol/lua';
import { writeIfPresent } from '../protocol/resting-scripts';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { slotOf } from '../redis/slots';
import type { FieldCommand } from './placement';
import { Shards } from './shards';

/** The user's own key. Its type is left for Redis to check. */
export class Plain extends Shards {
  readonly isPlain = true;
  readonly parts = 1;
  /**
   * The same for every plain key, since a cursor stays good even after a split and a merge: one server process walks
   * every hash table in the same order.
   */
  readonly tag = 'plain';

  /** With `mustExist`, a write that would create the key is refused, so that the caller can create it sharded. */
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

  override apply<Reply>(
    { name, effect }: FieldCommand,
    _: readonly Bytes[],
    args: readonly Arg[],
  ): Promise<Reply> {
    if (effect !== 'grow' || !this.mustExist) return this.send(0, name, args);
    const { slot, data } = this.address();
    return this.connection.run(writeIfPresent(this.type, name), slot, [data], [wordFor(name), ...args]);
  }
}
