import type { Generation, MovingManifest } from '../layout/manifest';
import type { ShardKeys } from '../layout/names';
import { shardOf } from '../layout/routing';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword, Delivery } from '../redis/command';
import { isReplyError } from '../redis/failures';
import { fanOut } from '../redis/fan-out';
import { leavingNoGarbage } from '../redis/lua-garbage';
import { type Piece, type Script, scriptPiece } from '../redis/script';
import type { CollectionType } from './collection-types';
import { RELOAD, type ShardCommand, wordFor } from './lua';
import * as sources from './source-scripts';
import * as targets from './target-scripts';

/** What a source shard says of some fields, to be handed to their target shard. */
export interface Answers {
  readonly fields: readonly Bytes[];
  readonly answers: readonly Bytes[];
}

export interface CopyResult {
  readonly missing: number;
  readonly different: number;
}

export interface Tally {
  readonly length: number;
  readonly settled: number;
  readonly touched: number;
}

export interface UserWrite {
  readonly name: ShardCommand;
  readonly grows: boolean;
}

/** The command was not applied, because the layout that it was sent for is out of date. */
export function isRefusal(error: unknown): boolean {
  return isReplyError(error, 'WRONGTYPE', RELOAD);
}

/** For a refusal that the client itself has reason to give. */
export function staleLayout(): Error {
  return Object.assign(new Error(`${RELOAD} the layout has changed`), { name: 'ReplyError' });
}

/** The shard scripts of one move, copying or reverting. Each rejects with a refusal once the move is over. */
export class Move {
  readonly key: StoredKey;
  readonly source: Generation;
  readonly target: Generation;

  constructor(
    layout: Layout,
    readonly manifest: MovingManifest,
    readonly type: CollectionType,
  ) {
    this.key = layout.key;
    this.source = manifest.source;
    this.target = manifest.target;
  }

  sourceOf(field: Bytes): number {
    return shardOf(field, this.source.shards);
  }

  targetOf(field: Bytes): number {
    return shardOf(field, this.target.shards);
  }

  /** Fields with the same route share a source shard and a target shard. */
  routeOf(field: Bytes): number {
    return this.sourceOf(field) * this.target.shards + this.targetOf(field);
  }

  /** `fields` share a route. The source is always asked before the target. */
  async answer(fields: readonly Bytes[]): Promise<Answers> {
    const shard = this.sourceOf(fields[0]!);
    const answers = await (this.manifest.phase === 'copying'
      ? this.onFrozen<Bytes[]>(sources.answerFrozen(this.type), shard, fields)
      : this.onSealed<Bytes[]>(sources.answerSealed(this.type), shard, fields));
    return { fields, answers };
  }

  /** While reverting: how long the values are that `answer` would bring. `fields` share a route. */
  valueLengths(fields: readonly Bytes[]): Promise<number[]> {
    const measure = leavingNoGarbage(sources.measureSealed(this.type));
    return this.onSealed(measure, this.sourceOf(fields[0]!), fields);
  }

  read(answers: Answers): Promise<(Bytes | null)[]> {
    return this.withAnswers(targets.read(this.type), answers);
  }

  write<Reply>(answers: Answers, command: UserWrite, args: readonly Arg[]): Promise<Reply> {
    const script = (command.grows ? targets.write : targets.remove)(this.type, command.name);
    return this.withAnswers(script, answers, [wordFor(command.name), ...args]);
  }

  /** As `write`, or without a command as `read`, for a transaction. */
  stage({ fields, answers }: Answers, command?: UserWrite, args: readonly Arg[] = []): Piece {
    const script = (command ? (command.grows ? targets.write : targets.remove) : targets.read)(
      this.type,
      command?.name,
    );
    const { keys, head } = this.targetCall(this.targetOf(fields[0]!));
    return scriptPiece(script, keys, [
      ...head,
      fields.length,
      ...fields,
      ...answers,
      ...(command ? [wordFor(command.name), ...args] : []),
    ]);
  }

  async settle(answers: Answers): Promise<void> {
    await this.withAnswers(leavingNoGarbage(targets.settle(this.type)), answers);
  }

  /** Inserts the untouched fields that are missing, and compares the others. */
  async copy(shard: number, fields: Bytes[], values: Bytes[]): Promise<CopyResult> {
    const args = ([fields.length] as Arg[]).concat(fields, values);
    const copy = leavingNoGarbage(targets.copy(this.type));
    const [missing, different] = await this.onTarget<[number, number]>(copy, shard, args);
    return { missing: Number(missing), different: Number(different) };
  }

  /** Freezes every source shard, even empty ones. */
  frozenLengths(inFlight?: number): Promise<number[]> {
    return fanOut(
      this.source.shards,
      (shard) => this.queryFrozen(shard, this.type.length, []).then(Number),
      inFlight,
    );
  }

  /** When reverting, this also makes every target shard adopt its origin. */
  tallies(inFlight?: number): Promise<Tally[]> {
    const tally = async (shard: number): Promise<Tally> => {
      const [length, settled, touched] = await this.onTarget<number[]>(targets.tally(this.type), shard, []);
      return { length: Number(length), settled: Number(settled), touched: Number(touched) };
    };
    return fanOut(this.target.shards, tally, inFlight);
  }

  queryFrozen<Reply>(shard: number, command: ShardCommand, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const script = sources.queryFrozen(this.type, command);
    return this.onFrozen(script, shard, [wordFor(command), ...args], delivery);
  }

  /** Runs a set command on the fields that were written during the aborted move. */
  querySealed<Reply>(shard: number, command: Keyword, args: Arg[] = [], delivery?: Delivery): Promise<Reply> {
    return this.onSealed(sources.querySealed(this.type), shard, [command, ...args], delivery);
  }

  queryTarget<Reply>(
    shard: number,
    role: 'DATA' | 'TOUCHED',
    command: ShardCommand,
    args: Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    return this.onTarget(
      targets.query(this.type, command),
      shard,
      [role, wordFor(command), ...args],
      delivery,
    );
  }

  sourceKeys(shard: number): ShardKeys {
    return this.key.names.shardKeys(this.source, shard);
  }

  private onFrozen<Reply>(
    script: Script,
    shard: number,
    args: readonly Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const { slot, data, gate, frozen } = this.sourceKeys(shard);
    const head: Arg[] = [Number(this.source.plain), Number(this.manifest.cache)];
    return this.key.connection.run(script, slot, [data, gate, frozen], head.concat(args), delivery);
  }

  private onSealed<Reply>(
    script: Script,
    shard: number,
    args: readonly Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const { slot, data, gate, touched } = this.sourceKeys(shard);
    return this.key.connection.run(script, slot, [data, gate, touched], [...args], delivery);
  }

  private withAnswers<Reply>(script: Script, { fields, answers }: Answers, rest: Arg[] = []): Promise<Reply> {
    return this.onTarget(script, this.targetOf(fields[0]!), [fields.length, ...fields, ...answers, ...rest]);
  }

  private onTarget<Reply>(script: Script, shard: number, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const { slot, keys, head } = this.targetCall(shard);
    return this.key.connection.run(script, slot, keys, head.concat(args), delivery);
  }

  private targetCall(shard: number): { slot: number; keys: Bytes[]; head: Arg[] } {
    const { manifest, key } = this;
    const { slot, data, gate, touched, count } = key.names.shardKeys(this.target, shard);
    const keys = [data, gate, touched, count];
    const isReverting = manifest.phase === 'reverting';
    if (isReverting) {
      const origin = key.names.shardKeys(manifest.origin, shard);
      keys.push(origin.data, origin.gate, origin.frozen);
    }
    const head: Arg[] = [Number(isReverting && manifest.origin.plain)];
    return { slot, keys, head };
  }
}
