import { carriesFieldTtls } from '../layout/manifest';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword, Delivery } from '../redis/command';
import { isReplyError } from '../redis/failures';
import { fanOut } from '../redis/fan-out';
import { leavingNoGarbage } from '../redis/lua-garbage';
import type { Piece, Script } from '../redis/script';
import * as freeing from './freeing-scripts';
import { RELOAD, type ShardCommand, wordFor } from './lua';
import { type Answers, MoveShards, type SourceSize, type Tally } from './move-shards';
import * as sources from './source-scripts';
import * as targets from './target-scripts';

export interface CopyResult {
  readonly missing: number;
  readonly different: number;
}

export interface UserWrite {
  readonly name: ShardCommand;
  /** It may add an element, so a full server must refuse it. */
  readonly grows: boolean;
}

/** The command was not applied, because the layout that it was sent for is out of date. */
export function isRefusal(error: unknown): boolean {
  return isReplyError(error, 'WRONGTYPE', RELOAD);
}

/** A refusal like a script's, for when the client itself finds that its layout is out of date. */
export function staleLayout(): Error {
  return Object.assign(new Error(`${RELOAD} the layout has changed`), { name: 'ReplyError' });
}

/**
 * The steps that writers and the runner take on the shards of a move. Each freezes, seals or adopts the shard that it
 * visits, and rejects with a refusal once the move is over. Reads go through `MoveReader`.
 */
export class Move extends MoveShards {
  /** Asks the source about `fields`, which share a route. An answer holds until the target's field is touched. */
  async answer(fields: readonly Bytes[]): Promise<Answers> {
    const ofSealed = this.frees ? freeing.answerSealed : sources.answerSealed;
    const script = this.isReverting ? ofSealed : sources.answerFrozen;
    const answers = await this.onSource<Bytes[]>(script(this.type), this.sourceOf(fields[0]!), fields);
    return { fields, answers };
  }

  /** During a revert: how long the values are that `answer` would bring. `fields` share a route. */
  valueLengths(fields: readonly Bytes[]): Promise<number[]> {
    const measure = leavingNoGarbage(sources.measureSealed(this.type));
    return this.onSource(measure, this.sourceOf(fields[0]!), fields);
  }

  write<Reply>(answers: Answers, command: UserWrite, args: readonly Arg[]): Promise<Reply> {
    return this.withAnswers(this.scriptFor(command), answers, [wordFor(command.name), ...args]);
  }

  /** What `write` would send, as one command of a transaction. */
  stageWrite(answers: Answers, command: UserWrite, args: readonly Arg[]): Piece {
    return this.pieceWithAnswers(this.scriptFor(command), answers, [wordFor(command.name), ...args]);
  }

  /** Applies the answers to the target, unless it has newer values. */
  async settle(answers: Answers): Promise<void> {
    await this.withAnswers(leavingNoGarbage(targets.settle(this.type)), answers);
  }

  /**
   * Inserts the untouched fields that a target shard lacks, and compares the other untouched ones. In a move that
   * carries per-field TTLs, `values` are entries.
   */
  async copy(shard: number, fields: Bytes[], values: Bytes[]): Promise<CopyResult> {
    const args = ([fields.length] as Arg[]).concat(fields, values);
    const carry = carriesFieldTtls(this.manifest) ? targets.carryEntries : targets.carry;
    const script = this.frees ? carry : targets.copy;
    const copy = leavingNoGarbage(script(this.type));
    const [missing, different] = await this.onTarget<[number, number]>(copy, shard, args);
    return { missing: Number(missing), different: Number(different) };
  }

  /**
   * Removes fields from a source shard, and resolves to how many of them it had. Call it only after their targets have
   * taken them, and a barrier has been passed.
   */
  free(shard: number, fields: readonly Bytes[]): Promise<number> {
    const script = this.isReverting ? freeing.freeSealed : freeing.freeFrozen;
    return this.onSource(leavingNoGarbage(script(this.type)), shard, fields).then(Number);
  }

  /** During a copy: from now on no source shard is freed any further. */
  async stopFreeing(inFlight: number): Promise<void> {
    const stop = (shard: number): Promise<unknown> =>
      this.onSource(freeing.stopFreeing(this.type), shard, []);
    await fanOut(this.source.shards, stop, inFlight);
  }

  /** Freezes or seals every source shard, and gives their sizes. */
  sourceSizes(inFlight?: number): Promise<SourceSize[]> {
    const script = this.isReverting ? freeing.sizeOfSealed : freeing.sizeOfFrozen;
    return this.sizesBy(script(this.type), inFlight);
  }

  /** During a copy that keeps its source: freezes every source shard, even an empty one, and gives their lengths. */
  frozenLengths(inFlight?: number): Promise<number[]> {
    const lengthOf = (shard: number): Promise<number> =>
      this.queryFrozen(shard, this.type.length, []).then(Number);
    return fanOut(this.source.shards, lengthOf, inFlight);
  }

  /** The counts of every target shard. During a revert, this also makes each adopt its origin. */
  tallies(inFlight?: number): Promise<Tally[]> {
    return this.talliesBy(targets.tally(this.type), inFlight);
  }

  /** During a copy: runs a read-only command on a source shard. */
  queryFrozen<Reply>(shard: number, command: ShardCommand, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const script = sources.queryFrozen(this.type, command);
    return this.onSource(script, shard, [wordFor(command), ...args], delivery);
  }

  /** During a revert: runs a read-only set command on the fields that clients wrote to a shard of the aborted copy. */
  querySealed<Reply>(shard: number, command: Keyword, args: Arg[] = [], delivery?: Delivery): Promise<Reply> {
    return this.onSource(sources.querySealed(this.type), shard, [command, ...args], delivery);
  }

  private scriptFor({ name, grows }: UserWrite): Script {
    const script = grows ? targets.write : targets.remove;
    return script(this.type, name);
  }
}
