import type { Layout } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import type { ShardCommand } from '../protocol/lua';
import type { Answers, Move } from '../protocol/move';
import { withAnswers } from '../protocol/routes';
import { sum } from '../quantities';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import { fieldsOf, type ScanReply } from '../redis/cursor-walk';
import type { Piece } from '../redis/script';
import { assertPassed, TickChecks } from './checks';
import { deleteIfEmptied } from './emptiness';
import { type Element, type FieldCommand, fieldOf, type Placement, type Urn } from './placement';
import { randomBelow } from './sample';

const DRAWN = 4;

/**
 * A key on the move. Its parts are the source shards, and then the target shards. Only calls on fields work
 * during a revert; the others finish it first.
 */
export class Moving implements Placement {
  readonly isPlain = false;
  readonly shards = undefined;
  readonly connection: Connection;
  readonly type: CollectionType;
  readonly parts: number;
  readonly tag: string;

  private readonly guard: TickChecks;

  constructor(
    private readonly layout: Layout,
    private readonly move: Move,
  ) {
    this.guard = new TickChecks(layout);
    this.connection = move.key.connection;
    this.type = move.type;
    this.parts = move.source.shards + move.target.shards;
    this.tag = `m${move.target.id}`;
  }

  routeOf(field: Bytes): number {
    return this.move.routeOf(field);
  }

  apply<Reply>(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Reply> {
    const { move } = this;
    const check = this.guard.ofKey();
    const request = Promise.all([move.answer(fields), check.request]).then(([answers]) => {
      assertPassed(check);
      return command.effect === 'read'
        ? (move.read(answers).then(command.replyFrom) as Promise<Reply>)
        : move.write<Reply>(answers, { name: command.name, grows: command.effect === 'grow' }, args);
    });
    if (command.effect !== 'shrink') return request;
    return request.then((reply) => deleteIfEmptied(this.layout).then(() => reply));
  }

  /** A source's answers never change, so they can be fetched ahead. */
  async stage(command: FieldCommand, fields: readonly Bytes[], args: readonly Arg[]): Promise<Piece> {
    const answers = await this.move.answer(fields);
    if (command.effect !== 'read') {
      return this.move.stage(answers, { name: command.name, grows: command.effect === 'grow' }, args);
    }
    return { ...this.move.stage(answers), replyFrom: command.replyFrom as Piece['replyFrom'] };
  }

  /** Nearly always, a field drawn at random settles it. During a revert, true means only that it did not. */
  async isEmpty(): Promise<boolean> {
    const { move, type } = this;
    const isCopying = move.manifest.phase === 'copying';
    const part = isCopying
      ? randomBelow(move.source.shards)
      : move.source.shards + randomBelow(move.target.shards);
    const present = await this.resolve(await this.query(part, type.random, [DRAWN]));
    return present.length === 0 && (!isCopying || (await this.length()) === 0);
  }

  async length(): Promise<number> {
    const before = sum(await this.move.frozenLengths());
    const change = sum((await this.move.tallies()).map((tally) => tally.length - tally.settled));
    return Math.max(0, before + change);
  }

  query<Reply>(part: number, command: ShardCommand, args: Arg[]): Promise<Reply> {
    const { move } = this;
    if (this.isFrozen(part)) return move.queryFrozen(part, command, args);
    return move.queryTarget(part - move.source.shards, 'DATA', command, args);
  }

  isFrozen(part: number): boolean {
    return part < this.move.source.shards;
  }

  /** All else that a target holds is in a source too, so only its touched fields are scanned. */
  async scan(part: number, args: Arg[], delivery?: Delivery): Promise<ScanReply> {
    const { move, type } = this;
    if (this.isFrozen(part)) return move.queryFrozen(part, type.scan, args, delivery);
    const [next, fields] = await move.queryTarget<ScanReply>(
      part - move.source.shards,
      'TOUCHED',
      'SSCAN',
      args,
      delivery,
    );
    return [next, type.scanWidth === 1 ? fields : fields.flatMap((field) => [field, NO_BYTES])];
  }

  current(items: Bytes[]): Promise<Element[]> {
    return this.resolve(fieldsOf(items, this.type.scanWidth));
  }

  /** Each present field is in exactly one urn: its source, or else its target's touched set. */
  async urns(): Promise<Urn[]> {
    const { move, type } = this;
    const present = async (fields: Bytes[]): Promise<Bytes[]> => (await this.resolve(fields)).map(fieldOf);
    const unanswered = ({ fields, answers }: Answers): Promise<Bytes[]> =>
      Promise.resolve(fields.filter((_, at) => answers[at] === ''));

    const sources = (await move.frozenLengths()).map((length, shard): Urn => ({
      size: length,
      draw: (count) => move.queryFrozen<Bytes[]>(shard, type.random, [-count]).then(present),
    }));
    const targets = (await move.tallies()).map(({ touched }, shard): Urn => ({
      size: touched,
      async draw(count) {
        const fields = await move.queryTarget<Bytes[]>(shard, 'TOUCHED', 'SRANDMEMBER', [-count]);
        return present((await withAnswers(move, fields, unanswered)).flat());
      },
    }));
    return [...sources, ...targets];
  }

  private async resolve(fields: Bytes[]): Promise<Element[]> {
    const batches = await withAnswers(this.move, fields, async (answers) =>
      (await this.move.read(answers)).flatMap((value, at): Element[] =>
        value === null ? [] : [[answers.fields[at]!, value]],
      ),
    );
    return batches.flat();
  }
}
