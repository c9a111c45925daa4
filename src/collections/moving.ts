import type { MovingManifest } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { Move, type UserWrite } from '../protocol/move';
import { MoveReader } from '../protocol/move-reader';
import { isReadOnlyError } from '../protocol/read-only';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Piece } from '../redis/script';
import { assertPassed, TickChecks } from './checks';
import { deleteAfterLastRemoval, deletingIfExpiredAway } from './emptiness';
import { MovingParts } from './moving-parts';
import type { FieldCommand, Placement } from './placement';

function asUserWrite({ name, effect }: FieldCommand): UserWrite {
  return { name, grows: effect === 'grow' };
}

/**
 * A key during a move by a copy. A call on fields asks their source shard first, and hands the answers to their target
 * shard.
 */
export class Moving extends MovingParts implements Placement {
  private readonly move: Move;
  private readonly checks: TickChecks;

  constructor(
    private readonly layout: Layout,
    manifest: MovingManifest,
    type: CollectionType,
  ) {
    super(new MoveReader(layout, manifest, type));
    this.move = new Move(layout, manifest, type);
    this.checks = new TickChecks(layout);
  }

  /** Reads and writes take the same number of steps to reach the target, so that neither overtakes the other. */
  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply> {
    const { move, reader } = this;
    if (command.effect === 'read') {
      const { name, replyFrom } = command;
      const request = replyFrom
        ? this.inTwoSteps(reader.answer(fields), (answers) => reader.read(answers).then(replyFrom))
        : this.inTwoSteps(reader.askSource(fields, name, args), (asked) => reader.askTarget(asked));
      return request as Promise<Reply>;
    }
    const write = (): Promise<Reply> =>
      this.inTwoSteps(move.answer(fields), (answers) =>
        move.write<Reply>(answers, asUserWrite(command), args),
      );
    if (command.effect === 'grow') return deletingIfExpiredAway(this.layout, 'grow')?.then(write) ?? write();
    return write().then(async (reply) => {
      await deleteAfterLastRemoval(this.layout);
      return reply;
    });
  }

  /**
   * The source shard is asked ahead of the transaction, and its answers must still hold when the transaction runs. So
   * even a read freezes that shard. A replica cannot freeze it, so there the answers are those of a moment earlier.
   */
  async stage(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece> {
    const { move, reader } = this;
    if (command.effect !== 'read') {
      await deletingIfExpiredAway(this.layout, command.effect);
      return move.stageWrite(await move.answer(fields), asUserWrite(command), args);
    }
    const answers = await move.answer(fields).catch((error: unknown) => {
      if (!isReadOnlyError(error)) throw error;
      return reader.answer(fields);
    });
    if (!command.replyFrom) return reader.stageAskTarget(await reader.askSource(fields, command.name, args));
    return { ...reader.stageRead(answers), replyFrom: command.replyFrom as Piece['replyFrom'] };
  }

  /** Goes on to the target once the source has answered, and the key is known to have this layout still. */
  private inTwoSteps<Answer, Reply>(
    asking: Promise<Answer>,
    onTarget: (answer: Answer) => Promise<Reply>,
  ): Promise<Reply> {
    const check = this.checks.ofKey();
    return Promise.all([asking, check.request]).then(([answer]) => {
      assertPassed(check);
      return onTarget(answer);
    });
  }
}
