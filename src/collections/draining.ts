import { generationsInUse } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import { outcomeIn, requestFor, type ScriptRequest, sendRequest } from '../protocol/together/request';
import type { Bytes } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { ScanReply } from '../redis/cursor-walk';
import type { Piece } from '../redis/script';
import {
  type Effect,
  type Element,
  elementsOf,
  type FieldCommand,
  MEMORY_USE,
  type Placement,
  type Urn,
} from './placement';

function unlessError<Reply>(result: unknown): Reply {
  if (result instanceof Error) throw result;
  return result as Reply;
}

/**
 * A key during a move in place, for calls that go in batches. Elements pass from one Redis key to another between any
 * two commands, so the whole key counts as one part, and each command on it is a script of the library.
 */
export class Draining implements Placement {
  readonly isPlain = false;
  readonly shards = undefined;
  readonly parts = 1;
  readonly connection: Connection;
  readonly tag: string;

  constructor(
    private readonly layout: Layout,
    targetId: string,
    readonly type: CollectionType,
  ) {
    this.connection = layout.key.connection;
    this.tag = `d${targetId}`;
  }

  /** The Redis keys of both ends. */
  get shardNames(): Bytes[] {
    const { key, manifest } = this.layout;
    return generationsInUse(manifest).flatMap((generation) => key.names.dataKeys(generation));
  }

  routeOf(): number {
    return 0;
  }

  apply<Reply>({ name, effect }: FieldCommand, _: readonly Bytes[], args: readonly Arg[]): Promise<Reply> {
    return this.run(this.requestFor(name, effect, args));
  }

  stage({ name, effect }: FieldCommand, _: readonly Bytes[], args: readonly Arg[]): Promise<Piece> {
    const request = this.requestFor(name, effect, args);
    const replyFrom = (reply: unknown): unknown => unlessError(outcomeIn(reply).results[0]);
    return Promise.resolve({
      ...this.connection.pieceFor(request.script, request.keys, request.args),
      replyFrom,
    });
  }

  length(): Promise<number> {
    return this.query(0, this.type.length, []).then(Number);
  }

  async isEmpty(): Promise<boolean> {
    return Number(await this.query(0, 'EXISTS', [])) === 0;
  }

  query<Reply>(_: number, command: ShardCommand, args: Arg[]): Promise<Reply> {
    return this.run(this.requestFor(command, 'read', args));
  }

  mayBeStale(): boolean {
    return false;
  }

  scan(_: number, args: Arg[], delivery?: Delivery): Promise<ScanReply> {
    return this.run(this.requestFor(this.type.scan, 'read', args), delivery);
  }

  current(items: Bytes[]): Element[] {
    return elementsOf(items, this.type.scanWidth);
  }

  async urns(): Promise<Urn[]> {
    return [{ size: await this.length(), draw: (count) => this.query(0, this.type.random, [-count]) }];
  }

  private requestFor(command: ShardCommand, effect: Effect, args: readonly Arg[]): ScriptRequest {
    const { connection, layout } = this;
    const { name } = layout.key;
    const words = [typeof command === 'string' ? command : command.inLibrary!, name, ...args];
    return requestFor(connection, { mode: 'STEP', use: MEMORY_USE[effect] }, [{ name, layout }], [words]);
  }

  private run<Reply>(request: ScriptRequest, delivery?: Delivery): Promise<Reply> {
    return sendRequest(this.connection, request, delivery).then(({ results }) => unlessError(results[0]));
  }
}
