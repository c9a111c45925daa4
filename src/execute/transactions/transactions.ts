import { allKeysOf, traitsOf } from '../../commands/traits';
import { CommandError } from '../../redis/failures';
import type { Request } from '../../redis/transport';
import type { CallOrder } from '../call-order';
import { JobTask } from '../job-task';
import type { Sequence } from '../scheduler/sequence';
import { argumentsOf, type Session, statusReply } from '../session';
import { sending } from '../simple-tasks';
import { acceptAll, Transaction } from './transaction';
import { TransactionJob } from './transaction-job';

const EXEC_WITH_ARGUMENTS =
  "EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command";

interface OpenTransaction<Raw> {
  readonly multi: Request<Raw>;
  readonly body: Request<Raw>[];
  /** The verdicts on its commands so far. True means that a command was refused, which dooms the transaction. */
  readonly verdicts: Promise<boolean>[];
  readonly sequence: Sequence | undefined;
}

/** How to ask the server what it makes of one command inside a transaction. */
interface Trial<Raw> {
  readonly ending: 'DISCARD' | 'EXEC';
  /** Whether the command dooms the transaction, going by the replies to the MULTI, the command and the ending. */
  readonly isDoomedBy: (replies: (Raw | Error)[]) => boolean;
  /** The answer while the application has a WATCH, which a trial would end. */
  readonly underWatch: Raw | Error;
}

/**
 * Collects the commands from a MULTI to its EXEC. The server sees a transaction only once it is whole, since
 * keyshard's own commands would fall into it.
 */
export class Transactions<Raw> {
  private open: OpenTransaction<Raw> | undefined;

  constructor(
    private readonly session: Session<Raw>,
    private readonly order: CallOrder,
  ) {}

  get isOpen(): boolean {
    return this.open !== undefined;
  }

  /** Whether a whole transaction on other keys may go straight to the server. Its EXEC would end a WATCH. */
  get mayPass(): boolean {
    const { order } = this;
    return (
      !this.isOpen && !this.session.watches.isAny && !order.isChangingWatches && order.isClearFor('keys')
    );
  }

  /**
   * Takes a command that begins, belongs to or ends a transaction, and returns false for any other. With
   * `isExecAhead`, the application does not wait for this command's answer before its EXEC, so the server need not be
   * asked about it now.
   */
  takes(request: Request<Raw>, sequence: Sequence | undefined, isExecAhead: boolean): boolean {
    const { name, args } = request;
    const { open, session } = this;
    if (!open) {
      if (name !== 'MULTI' || args.length > 0) return false;
      this.open = { multi: request, body: [], verdicts: [], sequence };
      if (!isExecAhead) request.answer(statusReply(session, 'OK'));
    } else if (name === 'EXEC' && args.length === 0) {
      this.exec(open, request, sequence);
    } else if (name === 'EXEC') {
      this.discard(open);
      request.answer(new CommandError(EXEC_WITH_ARGUMENTS));
    } else if (name === 'DISCARD') {
      this.discard(open);
      request.answer(statusReply(session, 'OK'));
    } else if (name === 'QUIT' || name === 'RESET') {
      this.discard(open);
      return false;
    } else if (name === 'MULTI' || name === 'WATCH') {
      this.refuseInside(open, request);
    } else {
      this.queue(open, request, isExecAhead);
    }
    return true;
  }

  private get isUnderWatch(): boolean {
    return this.session.watches.isAny || this.order.isWatchComing;
  }

  private queue(open: OpenTransaction<Raw>, request: Request<Raw>, isExecAhead: boolean): void {
    const refusal = request.errorInTransaction?.() ?? this.session.frontEnd?.objectionTo(request);
    if (refusal) {
      request.answer(refusal);
      open.verdicts.push(Promise.resolve(true));
      return;
    }
    open.body.push(request);
    if (!isExecAhead) this.answerQueued(open, request);
  }

  private answerQueued(open: OpenTransaction<Raw>, request: Request<Raw>): void {
    const queued = statusReply(this.session, 'QUEUED');
    // A cluster has no one server to ask.
    if (this.session.relay.isCluster) {
      request.answer(queued);
      return;
    }
    // If the user may not send MULTI, the trial has really run the command, as Redis would have. The transaction is
    // then doomed, so that the command does not run again.
    const isDoomedBy = ([ofMulti, reply]: (Raw | Error)[]): boolean =>
      ofMulti instanceof Error || reply instanceof Error;
    this.askServer(open, request, { ending: 'DISCARD', isDoomedBy, underWatch: queued });
  }

  /**
   * Answers a MULTI or a WATCH inside a transaction. The server is asked, since Redis goes on with the transaction
   * after that error, and Valkey dooms it.
   */
  private refuseInside(open: OpenTransaction<Raw>, request: Request<Raw>): void {
    const reason =
      request.name === 'MULTI' ? 'MULTI calls can not be nested' : 'WATCH inside MULTI is not allowed';
    this.askServer(open, request, {
      ending: 'EXEC',
      isDoomedBy: ([, , ofExec]) => ofExec instanceof Error,
      underWatch: new CommandError(`ERR ${reason}`),
    });
  }

  /** Answers `request` as the server does in a transaction that holds nothing else. */
  private askServer(open: OpenTransaction<Raw>, request: Request<Raw>, trial: Trial<Raw>): void {
    const verdict = new Promise<boolean>((resolve) => {
      const begin = (): void => resolve(this.runTrial(request, trial));
      this.order.run(sending(begin), { keys: [], reach: 'keys', watches: 'uses', sequence: open.sequence });
    });
    open.verdicts.push(verdict);
  }

  /** Resolves to whether the transaction is doomed. It sends before it returns. */
  private async runTrial(
    request: Request<Raw>,
    { ending, isDoomedBy, underWatch }: Trial<Raw>,
  ): Promise<boolean> {
    const { relay, watches } = this.session;
    if (watches.isAny) {
      request.answer(underWatch);
      return false;
    }
    const commands = [
      relay.prepare('MULTI', []),
      relay.prepare(request.name, argumentsOf(request), { spelling: request.name }),
      relay.prepare(ending, []),
    ];
    try {
      const replies = await relay.sendTogether(commands, allKeysOf(request)[0]);
      request.answer(replies[1] as Raw | Error);
      return isDoomedBy(replies);
    } catch (error) {
      request.answer(error as Error);
      return true;
    }
  }

  private discard({ multi, body, verdicts, sequence }: OpenTransaction<Raw>): void {
    const { session } = this;
    this.open = undefined;
    // A command that the server is being asked about gets the server's answer.
    void Promise.all(verdicts).then(() => acceptAll(session, multi, body));
    if (!this.isUnderWatch) return;
    const unwatch = sending(() => session.watches.unwatch());
    this.order.run(unwatch, { keys: [], reach: 'keys', watches: 'ends', sequence });
  }

  private exec(
    { multi, body, verdicts }: OpenTransaction<Raw>,
    exec: Request<Raw>,
    sequence: Sequence | undefined,
  ): void {
    const { session } = this;
    this.open = undefined;
    const transaction = new Transaction(session, multi, body, exec);
    const keys = [
      ...new Set(body.flatMap((request) => session.scope.possibleKeysOf(request, traitsOf(request.name)))),
    ];
    const concernsAllKeys =
      transaction.sorts.size > 0 || body.some(({ name }) => traitsOf(name).reach === 'connection');
    const job = new TransactionJob(session, transaction, keys, verdicts);
    this.order.run(new JobTask(session.caller.connection, job), {
      keys,
      reach: concernsAllKeys ? 'connection' : 'keys',
      watches: this.isUnderWatch || job.looksAhead ? 'ends' : 'uses',
      sequence,
    });
  }
}
