import type { Generation, MovingManifest } from '../layout/manifest';
import type { ShardKeys } from '../layout/names';
import { shardOf } from '../layout/routing';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import { fanOut } from '../redis/fan-out';
import type { Piece, Script } from '../redis/script';
import type { CollectionType } from './collection-types';

/** What a source shard says of some fields, to be handed to their target shard. See source-scripts.ts. */
export interface Answers {
  readonly fields: readonly Bytes[];
  readonly answers: readonly Bytes[];
}

/** The counts of one target shard. */
export interface Tally {
  readonly length: number;
  /** How many elements it has taken over from the sources. */
  readonly settled: number;
  /** For how many fields the sources' answers are out of date. */
  readonly touched: number;
}

/** What one source shard has. freeing-scripts.ts says what its balance is. */
export interface SourceSize {
  readonly length: number;
  /** Only the source of a revert has touched fields. */
  readonly touched: number;
  readonly balance: number;
}

/** One Redis key, and its slot. */
export interface Located {
  readonly slot: number;
  readonly name: Bytes;
}

/** The keys and the first arguments that every script on one target shard takes. */
interface TargetCall {
  readonly slot: number;
  readonly keys: Bytes[];
  readonly firstArgs: Arg[];
}

/** The shards of one move, copying or reverting: which of them a field belongs to, and how to run a script on one. */
export abstract class MoveShards {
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

  get isReverting(): boolean {
    return this.manifest.phase === 'reverting';
  }

  get frees(): boolean {
    return this.manifest.frees === true;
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

  sourceKeys(shard: number): ShardKeys {
    return this.key.names.shardKeys(this.source, shard);
  }

  /** Where a source shard has its elements, once it is frozen or sealed. */
  sourceData(shard: number): Located {
    const { slot, data, frozen } = this.sourceKeys(shard);
    return { slot, name: this.isReverting ? data : frozen };
  }

  /** Runs a script on a source shard, with the keys and first arguments that source scripts take in this phase. */
  protected onSource<Reply>(
    script: Script,
    shard: number,
    args: readonly Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const { connection } = this.key;
    const { slot, data, gate, frozen, touched, count } = this.sourceKeys(shard);
    if (this.isReverting) {
      return connection.run(script, slot, [data, gate, touched, count], [...args], delivery);
    }
    const firstArgs: Arg[] = [Number(this.source.plain), Number(this.manifest.cache)];
    return connection.run(script, slot, [data, gate, frozen], firstArgs.concat(args), delivery);
  }

  protected onTarget<Reply>(script: Script, shard: number, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const { slot, keys, firstArgs } = this.targetCall(shard);
    return this.key.connection.run(script, slot, keys, firstArgs.concat(args), delivery);
  }

  /** Hands a source's answers to a script on the target shard of their fields. */
  protected withAnswers<Reply>(script: Script, answers: Answers, moreArgs: Arg[] = []): Promise<Reply> {
    return this.onTarget(script, this.targetOf(answers.fields[0]!), argsWith(answers, moreArgs));
  }

  /** What `withAnswers` would send, as one command of a transaction. */
  protected pieceWithAnswers(script: Script, answers: Answers, moreArgs: Arg[] = []): Piece {
    return this.pieceOnTarget(script, this.targetOf(answers.fields[0]!), argsWith(answers, moreArgs));
  }

  /** What `onTarget` would send, as one command of a transaction. */
  protected pieceOnTarget(script: Script, shard: number, args: Arg[]): Piece {
    const { keys, firstArgs } = this.targetCall(shard);
    return this.key.connection.pieceFor(script, keys, firstArgs.concat(args));
  }

  protected talliesBy(script: Script, inFlight?: number): Promise<Tally[]> {
    const tallyOf = async (shard: number): Promise<Tally> => {
      const [length, settled, touched] = await this.onTarget<number[]>(script, shard, []);
      return { length: Number(length), settled: Number(settled), touched: Number(touched) };
    };
    return fanOut(this.target.shards, tallyOf, inFlight);
  }

  protected sizesBy(script: Script, inFlight?: number): Promise<SourceSize[]> {
    const sizeOf = async (shard: number): Promise<SourceSize> => {
      const [length, touched, balance] = await this.onSource<number[]>(script, shard, []);
      return { length: Number(length), touched: Number(touched), balance: Number(balance) };
    };
    return fanOut(this.source.shards, sizeOf, inFlight);
  }

  private targetCall(shard: number): TargetCall {
    const { manifest, key } = this;
    const { slot, data, gate, touched, count } = key.names.shardKeys(this.target, shard);
    const keys = [data, gate, touched, count];
    const flags = this.frees ? 'frees' : '';
    if (manifest.phase === 'copying') return { slot, keys, firstArgs: [flags as Bytes] };
    const origin = key.names.shardKeys(manifest.origin, shard);
    keys.push(origin.data, origin.gate, origin.frozen);
    return { slot, keys, firstArgs: [(manifest.origin.plain ? `${flags} plain` : flags) as Bytes] };
  }
}

function argsWith({ fields, answers }: Answers, moreArgs: Arg[]): Arg[] {
  return [fields.length, ...fields, ...answers, ...moreArgs];
}
