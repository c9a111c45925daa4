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
import { type Element, elementsOf, type FieldCommand, type Placement, type Urn } from './placement';

const LENGTHS_IN_FLIGHT = 256;
const FIRST_LOOK = 8;

/** The Redis keys of a collection that is not moving. */
export abstract class Shards implements Placement {
  abstract readonly isPlain: boolean;
  abstract readonly parts: number;
  abstract readonly tag: string;

  constructor(
    readonly connection: Connection,
    readonly type: CollectionType,
  ) {}

  get shards(): Shards {
    return this;
  }

  abstract address(shard: number): ShardAddress;

  /** One native command, wherever that is safe. Only `apply` may create a shard of a sharded key. */
  abstract send<Reply>(
    shard: number,
    command: ShardCommand,
    args?: readonly Arg[],
    grows?: boolean,
    delivery?: Delivery,
  ): Promise<Reply>;

  routeOf(field: Bytes): number {
    return shardOf(field, this.parts);
  }

  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply> {
    return this.send(this.routeOf(fields[0]!), command.name, args, command.effect === 'grow');
  }

  stage({ name }: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece> {
    return Promise.resolve({
      name: name as Keyword,
      args: [this.address(this.routeOf(fields[0]!)).data, ...args],
    });
  }

  lengths(): Promise<number[]> {
    return fanOut(this.parts, (shard) => this.send(shard, this.type.length).then(Number), LENGTHS_IN_FLIGHT);
  }

  length(): Promise<number> {
    return this.lengths().then(sum);
  }

  async isEmpty(): Promise<boolean> {
    const first = await fanOut(Math.min(this.parts, FIRST_LOOK), (shard) =>
      this.send(shard, this.type.length).then(Number),
    );
    return sum(first) === 0 && (this.parts <= FIRST_LOOK || (await this.length()) === 0);
  }

  query<Reply>(part: number, command: ShardCommand, args: Arg[]): Promise<Reply> {
    return this.send(part, command, args);
  }

  isFrozen(): boolean {
    return false;
  }

  scan(part: number, args: Arg[], delivery?: Delivery): Promise<ScanReply> {
    return this.send(part, this.type.scan, args, false, delivery);
  }

  current(items: Bytes[]): Element[] {
    return elementsOf(items, this.type.scanWidth);
  }

  async urns(): Promise<Urn[]> {
    return (await this.lengths()).map((size, shard) => ({
      size,
      draw: (count) => this.send(shard, this.type.random, [-count]),
    }));
  }

  protected sendTo<Reply>(
    { slot, data }: ShardAddress,
    command: ShardCommand,
    args: readonly Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    if (typeof command === 'string') return this.connection.send(slot, command, [data, ...args], delivery);
    return this.connection.run(ownCommand(this.type, command), slot, [data], [wordFor(command), ...args]);
  }
}
