import type { ShardAddress } from '../layout/names';
import type { CollectionType } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Keyword, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { ScanReply } from '../redis/cursor-walk';
import type { MemoryUse, Piece } from '../redis/script';

/** A set's members have the empty value. */
export type Element = [field: Bytes, value: Bytes];

/** What a command does to a collection. A `grow` may add elements, and so may create the key. */
export type Effect = 'read' | 'grow' | 'shrink';

export const MEMORY_USE: Record<Effect, MemoryUse> = { read: 'reads', grow: 'grows', shrink: 'frees' };

/** A command on some fields of a collection. */
export type FieldCommand =
  | {
      readonly name: Keyword;
      readonly effect: 'read';
      /**
       * Builds Redis's reply from the fields' values. It is used during a copy, when no single Redis key can run the
       * command. Without `replyFrom` the command runs at both ends of the move, and must reply with an item for each
       * field.
       */
      readonly replyFrom?: (values: (Bytes | null)[]) => unknown;
    }
  | { readonly name: ShardCommand; readonly effect: 'grow' | 'shrink' };

/** One Redis key to draw random fields from. A draw may repeat a field, and may come back short. */
export interface Urn {
  readonly size: number;
  draw(count: number): Promise<Bytes[]>;
}

/**
 * How to reach the elements of a plain, a sharded or a moving key. A *part* is one Redis key that holds some of them.
 * Each method rejects with a refusal once the key's layout has changed.
 */
export interface Placement {
  readonly connection: Connection;
  readonly type: CollectionType;
  readonly isPlain: boolean;
  /** Undefined while the key is moving. */
  readonly shards: RestingPlacement | undefined;
  /** How many parts there are. */
  readonly parts: number;
  /**
   * How many of the first parts may hand elements to the later parts at any time, as in a move that frees its source. A
   * reader must read these parts before the later ones, or it could miss an element that passes between them.
   */
  readonly shrinkingParts?: number;
  /** Differs between placements whose parts differ. A position in a scan is good only under the tag that it was taken under. */
  readonly tag: string;
  /** Fields with the same route can go in one command. */
  routeOf(field: Bytes): number;
  /** Runs a command on `fields`, which share a route. `args` is all that follows the key. Calls on one route keep their order. */
  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply>;
  /** The command that does what `apply` would, for a transaction that makes sure of the layout itself. */
  stage(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece>;
  length(): Promise<number>;
  /** An exact count, for a placement whose `length` may be too low. It may have to visit every element. */
  countElements?(): Promise<number>;
  isEmpty(): Promise<boolean>;
  /** Runs a read-only command on a part. */
  query<Reply>(part: number, command: ShardCommand, args: Arg[]): Promise<Reply>;
  /** Whether a part may hold values that are out of date, so that what `query` finds there must go through `current`. */
  mayBeStale(part: number): boolean;
  /** One step of a scan of a part. `args` start with the cursor. What it finds must go through `current`. */
  scan(part: number, args: Arg[], delivery?: Delivery): Promise<ScanReply>;
  /** What `scan` or `query` found, as it is now. Elements that are gone are left out. */
  current(items: Bytes[]): Element[] | Promise<Element[]>;
  /** Keys to draw from, such that each element is drawn from exactly one. */
  urns(): Promise<Urn[]>;
}

/** The placement of a key that is not moving. Its parts are its shards, and each element is in exactly one. */
export interface RestingPlacement extends Placement {
  readonly shards: RestingPlacement;
  address(shard: number): ShardAddress;
  /** Runs a command that reads or removes elements. Only `apply` may add them. */
  send<Reply>(shard: number, command: ShardCommand, args?: readonly Arg[]): Promise<Reply>;
  query<Reply>(shard: number, command: ShardCommand, args: Arg[], delivery?: Delivery): Promise<Reply>;
  lengths(): Promise<number[]>;
  mayBeStale(): boolean;
  current(items: Bytes[]): Element[];
}

/** Reads a flat reply that has `width` items for each element. */
export function elementsOf(items: Bytes[], width: number): Element[] {
  const elements: Element[] = [];
  for (let i = 0; i < items.length; i += width) {
    elements.push([items[i]!, width === 2 ? items[i + 1]! : NO_BYTES]);
  }
  return elements;
}

/** The inverse of `elementsOf`. */
export function flatElements(elements: Iterable<Element>, withValues: boolean): Bytes[] {
  const items: Bytes[] = [];
  for (const [field, value] of elements) {
    items.push(field);
    if (withValues) items.push(value);
  }
  return items;
}

export function fieldOf([field]: Element): Bytes {
  return field;
}
