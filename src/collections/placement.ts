import type { CollectionType } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Keyword, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { ScanReply } from '../redis/cursor-walk';
import type { Piece } from '../redis/script';
import type { Shards } from './shards';

/** A set's members have the empty value. */
export type Element = [field: Bytes, value: Bytes];

/** A `grow` may add elements, and so may create the key. */
export type Effect = 'read' | 'grow' | 'shrink';

/** A command on some fields of a collection. */
export type FieldCommand =
  | {
      readonly name: Keyword;
      readonly effect: 'read';
      /** What Redis would reply, given the fields' values. Used during a move. */
      readonly replyFrom: (values: (Bytes | null)[]) => unknown;
    }
  | { readonly name: ShardCommand; readonly effect: 'grow' | 'shrink' };

/** One key to draw from. A draw is with replacement, and may come back short. */
export interface Urn {
  readonly size: number;
  draw(count: number): Promise<Bytes[]>;
}

/** How to reach the elements of a plain, a sharded or a moving key. Each method rejects with a refusal once that has changed. */
export interface Placement {
  readonly connection: Connection;
  readonly type: CollectionType;
  readonly isPlain: boolean;
  /** Unless the key is moving: its shards, among which each element is found exactly once. */
  readonly shards: Shards | undefined;
  /** How many Redis keys hold elements. */
  readonly parts: number;
  /** A position in a scan is good only under the tag that it was taken under. */
  readonly tag: string;
  /** Fields with the same route can go in one command. */
  routeOf(field: Bytes): number;
  /** `fields` share a route, and `args` is all that follows the key. Calls on one route keep their order. */
  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply>;
  /** The command that does what `apply` would, for a transaction that makes sure of the layout itself. */
  stage(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece>;
  length(): Promise<number>;
  isEmpty(): Promise<boolean>;
  /** Runs a read-only command on a part. */
  query<Reply>(part: number, command: ShardCommand, args: Arg[]): Promise<Reply>;
  /** Whether what `query` finds in a part may have changed since. */
  isFrozen(part: number): boolean;
  scan(part: number, args: Arg[], delivery?: Delivery): Promise<ScanReply>;
  /** What `scan` or `query` found, as it is now. Elements that are gone are left out. */
  current(items: Bytes[]): Element[] | Promise<Element[]>;
  urns(): Promise<Urn[]>;
}

export function elementsOf(items: Bytes[], width: number): Element[] {
  const elements: Element[] = [];
  for (let i = 0; i < items.length; i += width) {
    elements.push([items[i]!, width === 2 ? items[i + 1]! : NO_BYTES]);
  }
  return elements;
}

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
