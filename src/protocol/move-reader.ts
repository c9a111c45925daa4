import { sum } from '../quantities';
import { BATCH_ELEMENTS } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Delivery, Keyword } from '../redis/command';
import { CursorWalk } from '../redis/cursor-walk';
import { fanOut, fanOutOver } from '../redis/fan-out';
import type { Piece } from '../redis/script';
import * as freeing from './freeing-scripts';
import { type ShardCommand, wordFor } from './lua';
import { type Answers, MoveShards } from './move-shards';
import { routedBatches } from './routes';
import * as sources from './source-scripts';
import * as targets from './target-scripts';

/** Which key of a shard a command runs on: its elements, or its set of touched fields. */
export type ShardRole = 'DATA' | 'TOUCHED';

/** The fields of one target shard that clients added or deleted during a copy that was then aborted. */
interface LengthChanges {
  readonly added: Set<Bytes>;
  readonly deleted: Set<Bytes>;
}

/**
 * One shard's reply to a read, with an item for each field. A source marks with 1 each field that it answers for, and a
 * target each field that is touched.
 */
type MarkedReply = [marks: number[], items: unknown[]];

/** What a source has said to a read of some fields. `words` are what its script was given. */
export interface SourceReply {
  readonly fields: readonly Bytes[];
  readonly words: Arg[];
  readonly reply: MarkedReply;
}

export const DELETED = '-';

/** The source's item for each field that it answers for and that is untouched, and otherwise the target's. */
function merged([isKnown, ofSource]: MarkedReply, [isTouched, ofTarget]: MarkedReply): unknown[] {
  const isPending = (at: number): boolean => Number(isKnown[at]) === 1 && Number(isTouched[at]) === 0;
  return ofTarget.map((item, at) => (isPending(at) ? ofSource[at] : item));
}

/**
 * Reads the shards of a move as they stand. It never writes, so it works on a replica. Each method rejects with a
 * refusal once the move is over.
 */
export class MoveReader extends MoveShards {
  /**
   * Asks the source about `fields`, which share a route. If the source is not yet frozen or sealed, no write has got
   * past it to the target, so its answers are the truth at this instant.
   */
  async answer(fields: readonly Bytes[]): Promise<Answers> {
    const ofAborted = this.frees ? freeing.peekAbortedAnswers : sources.peekAbortedAnswers;
    const script = this.isReverting ? ofAborted : sources.peekAnswers;
    const answers = await this.onSource<Bytes[]>(script(this.type), this.sourceOf(fields[0]!), fields);
    return { fields, answers };
  }

  /** Each field's value, or null: the source's answer, unless the target has something newer. */
  read(answers: Answers): Promise<(Bytes | null)[]> {
    return this.withAnswers(targets.read(this.type), answers);
  }

  /** What `read` would send, as one command of a transaction. */
  stageRead(answers: Answers): Piece {
    return this.pieceWithAnswers(targets.read(this.type), answers);
  }

  /** Starts a read whose reply does not follow from the fields' values, such as HTTL. `fields` share a route. */
  async askSource(fields: readonly Bytes[], command: Keyword, args: readonly Arg[]): Promise<SourceReply> {
    const words = [fields.length, ...fields, command, ...args];
    const shard = this.sourceOf(fields[0]!);
    const reply = await (this.isReverting
      ? this.onSource<MarkedReply>(sources.peekAbortedReply(this.type), shard, [Number(this.frees), ...words])
      : this.onSource<MarkedReply>(sources.peekReply(this.type), shard, words));
    return { fields, words, reply };
  }

  /** Finishes that read, and resolves to the command's reply. */
  askTarget({ fields, words, reply }: SourceReply): Promise<unknown[]> {
    const asking = this.onTarget<MarkedReply>(targets.reply(this.type), this.targetOf(fields[0]!), words);
    return asking.then((ofTarget) => merged(reply, ofTarget));
  }

  /** What `askTarget` would send, as one command of a transaction. */
  stageAskTarget({ fields, words, reply }: SourceReply): Piece {
    const piece = this.pieceOnTarget(targets.reply(this.type), this.targetOf(fields[0]!), words);
    return { ...piece, replyFrom: (ofTarget) => merged(reply, ofTarget as MarkedReply) };
  }

  /** What the target alone has of `fields`, which share a route. */
  readTarget(fields: readonly Bytes[]): Promise<(Bytes | null)[]> {
    return this.read({ fields, answers: fields.map(() => NO_BYTES) });
  }

  /** Runs a read-only command on a source shard. Only the source of a revert has touched fields. */
  querySource<Reply>(
    shard: number,
    role: ShardRole,
    command: ShardCommand,
    args: Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const words = [wordFor(command), ...args];
    const ofCopy = this.frees ? freeing.peekQuery : sources.peekQuery;
    return this.isReverting
      ? this.onSource(sources.peekAbortedQuery(this.type, command), shard, [role, ...words], delivery)
      : this.onSource(ofCopy(this.type, command), shard, words, delivery);
  }

  /** Runs a read-only command on a target shard. */
  queryTarget<Reply>(
    shard: number,
    role: ShardRole,
    command: ShardCommand,
    args: Arg[],
    delivery?: Delivery,
  ): Promise<Reply> {
    const script = targets.query(this.type, command);
    return this.onTarget(script, shard, [role, wordFor(command), ...args], delivery);
  }

  /** How many elements the key has. */
  length(): Promise<number> {
    return this.isReverting && !this.frees ? this.lengthDuringRevert() : this.sumOfBalances();
  }

  /**
   * The targets are counted first. Every change that they then show was made after its source was frozen or sealed, so the
   * source's balance, read later, is the one that the change started from.
   */
  private async sumOfBalances(): Promise<number> {
    const tallies = await this.talliesBy(targets.peekTally(this.type));
    const change = sum(tallies.map(({ length, settled }) => length - settled));
    const script = this.isReverting ? freeing.peekAbortedSize : freeing.peekSize;
    const sizes = await this.sizesBy(script(this.type));
    return Math.max(0, sum(sizes.map(({ balance }) => balance)) + change);
  }

  /**
   * The length during a revert that keeps its source. No counter says what the revert has yet to carry back, so this
   * visits every field that was written during the copy. Each target shard then corrects its own length in one script,
   * so that no field is counted twice as the revert goes on.
   */
  private async lengthDuringRevert(): Promise<number> {
    const changes = await this.findLengthChanges();
    const lengths = await fanOut(this.target.shards, (shard) => {
      const { added, deleted } = changes[shard]!;
      const args = [added.size, ...added, ...deleted];
      return this.onTarget(targets.revertedLength(this.type), shard, args).then(Number);
    });
    return Math.max(0, sum(lengths));
  }

  /** For each target shard: the touched fields that only the revert's source has, and those that only the target has. */
  private async findLengthChanges(): Promise<LengthChanges[]> {
    const changes = Array.from({ length: this.target.shards }, (): LengthChanges => ({
      added: new Set(),
      deleted: new Set(),
    }));
    const compare = async (fields: Bytes[]): Promise<void> => {
      const { answers } = await this.answer(fields);
      const inTarget = await this.readTarget(fields);
      const { added, deleted } = changes[this.targetOf(fields[0]!)]!;
      for (const [at, field] of fields.entries()) {
        const isInSource = answers[at] !== DELETED;
        const isInTarget = inTarget[at] !== null;
        if (isInSource && !isInTarget) added.add(field);
        if (!isInSource && isInTarget) deleted.add(field);
      }
    };
    const walk = new CursorWalk(
      this.key.connection,
      this.source.shards,
      1,
      (shard, cursor, count, delivery) =>
        this.querySource(shard, 'TOUCHED', 'SSCAN', [cursor, 'COUNT', count], delivery),
    );
    while (!walk.isDone) {
      const pages = await walk.next(BATCH_ELEMENTS);
      const touched = pages.flatMap((page) => page.items);
      await fanOutOver(routedBatches(this, touched), compare);
    }
    return changes;
  }
}
