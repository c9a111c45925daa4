import type { ShardAddress } from '../layout/names';
import { shardOf } from '../layout/routing';
import type { CollectionType } from '../protocol/collection-types';
import { type ShardCommand, wordFor } from '../protocol/lua';
import { ownCommand } from '../protocol/resting-scripts';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { ScanReply } from '../redis/cursor-walk';
import { fanOut } from '../redis/fan-out';
import type { Piece } from '../redis/script';
import { type Element, elementsOf, type FieldCommand, type RestingPlacement, type Urn } from './placement';

const LENGTHS_IN_FLIGHT = 256;
/** A key that is not empty nearly always has an element in one of its first few shards. */
const SHARDS_TRIED_FIRST = 8;

/** Runs a native or a Lua command on one shard, as it stands. */
export function sendToShard<Reply>(
  shards: RestingPlacement,
  shard: number,
  command: ShardCommand,
  args: readonly Arg[],
  delivery?: Delivery,
): Promise<Reply> {
  const { connection, type } = shards;
  const { slot, data } = shards.address(shard);
  if (typeof command === 'string') return connection.send(slot, command, [data, ...args], delivery);
  return connection.run(ownCommand(type, command), slot, [data], [wordFor(command), ...args]);
}

/** The Redis keys of a collection that is not moving. A plain key counts as one shard. */
export abstract class Shards implements RestingPlacement {
  abstract readonly isPlain: boolean;
  abstract readonly parts: number;
  abstract readonly tag: string;

  constructor(
    readonly connection: Connection,
    readonly type: CollectionType,
  ) {}

  get shards(): RestingPlacement {
    return this;
  }

  abstract address(shard: number): ShardAddress;

  send<Reply>(shard: number, command: ShardCommand, args: readonly Arg[] = []): Promise<Reply> {
    return sendToShard(this, shard, command, args);
  }

  query<Reply>(shard: number, command: ShardCommand, args: Arg[], delivery?: Delivery): Promise<Reply> {
    return sendToShard(this, shard, command, args, delivery);
  }

  routeOf(field: Bytes): number {
    return shardOf(field, this.parts);
  }

  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply> {
    return this.send(this.routeOf(fields[0]!), command.name, args);
  }

  stage({ name }: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece> {
    const { data } = this.address(this.routeOf(fields[0]!));
    return Promise.resolve({ name: name as Keyword, args: [data, ...args] });
  }

  lengths(): Promise<number[]> {
    return lengthsOfFirst(this, this.parts);
  }

  length(): Promise<number> {
    return this.lengths().then(sum);
  }

  async isEmpty(): Promise<boolean> {
    const tried = Math.min(this.parts, SHARDS_TRIED_FIRST);
    if (sum(await lengthsOfFirst(this, tried)) > 0) return false;
    return tried === this.parts || this.hasNoElements();
  }

  protected async hasNoElements(): Promise<boolean> {
    return (await this.length()) === 0;
  }

  mayBeStale(): boolean {
    return false;
  }

  scan(shard: number, args: Arg[], delivery?: Delivery): Promise<ScanReply> {
    return this.query(shard, this.type.scan, args, delivery);
  }

  current(items: Bytes[]): Element[] {
    return elementsOf(items, this.type.scanWidth);
  }

  async urns(): Promise<Urn[]> {
    const lengths = await this.lengths();
    return lengths.map((size, shard) => ({
      size,
      draw: (count) => this.query(shard, this.type.random, [-count]),
    }));
  }
}

function lengthsOfFirst(shards: RestingPlacement, count: number): Promise<number[]> {
  const lengthOf = (shard: number): Promise<number> =>
    shards.query(shard, shards.type.length, []).then(Number);
  return fanOut(count, lengthOf, LENGTHS_IN_FLIGHT);
}
