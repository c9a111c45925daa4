import { peekLayout, rememberedCreation } from '../collections/layout-cache';
import { isOwnCursor } from '../collections/scan';
import { ON_PLAIN, submit } from '../execute/execute';
import { CommandError } from '../commands/parsing';
import { collectorOf } from '../protocol/collector/collector';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { slotOf } from '../redis/slots';
import { Lane } from '../execute/turns';
import { CommandJob, leavesScope, type Session } from './command-job';
import { LISTS_KEYS, SCANS_A_KEY } from './command-lists';
import { Holds } from './holds';
import { JobRun } from './job';
import { listKeysAsPlain } from './key-listing';
import { assertSortsMayRun, isPatternSort, runPatternSort, withSortsInScripts } from './pattern-sorts';
import { argumentsOf, type Request, status, type Wire } from './request';
import type { Scope } from './scope';
import { allKeysOf, type Traits, traitsOf } from './traits';
import { TransactionJob } from './transaction-job';
import { ABORTED } from './transaction-steps';
import { Watches } from './watches';

interface OpenTransaction<Raw> {
  readonly requests: Request<Raw>[];
  /** What the server has said of its commands so far. True for one that it refused. */
  readonly verdicts: Promise<boolean>[];
}

/**
 * Takes one connection's commands in order. What names no key in scope goes through untouched, and so does what
 * names only plain keys, with a guard where a fence would not refuse it. The rest goes to the command table.
 */
export class Router<Raw> {
  readonly session: Session<Raw>;
  private transaction: OpenTransaction<Raw> | undefined;
  private listings = 0;
  private transactions = 0;
  readonly holds = new Holds();

  constructor(connection: Connection, wire: Wire<Raw>, scope: Scope) {
    this.session = { wire, scope, caller: scope.callerOn(connection), watches: new Watches(wire) };
  }

  /**
   * A command's keys that are in scope. With none, it can go to the server with no more ado, and otherwise to
   * `onKeys`. Undefined if it must go to `route`.
   */
  keysIn(request: Pick<Request<Raw>, 'name' | 'args'>, traits: Traits): Bytes[] | undefined {
    const { holds } = this;
    if (holds.isHolding || this.transaction || traits.isBarrier || traits.isOfTransactions) return undefined;
    this.noteCall();
    if (traits.isSort && isPatternSort(request, this.session.scope)) return undefined;
    if (this.needsDescription(request, traits)) return undefined;
    return holds.hasPins && this.meetsPin([request]) ? undefined : this.session.scope.keysOf(request, traits);
  }

  private noteCall(): void {
    const { caller, scope } = this.session;
    collectorOf(caller.connection).noteCall(scope.literalStarts);
  }

  letsPass(request: Pick<Request<Raw>, 'name' | 'args'>): boolean {
    return this.keysIn(request, traitsOf(request.name))?.length === 0;
  }

  /** For commands that came together. The server need not be asked about each one of a whole transaction. */
  routeAll(requests: readonly Request<Raw>[]): void {
    const lastExec = requests.findLastIndex(({ name }) => name === 'EXEC');
    requests.forEach((request, at) => this.route(request, at < lastExec));
  }

  route(request: Request<Raw>, isExecAhead = false): void {
    const { holds } = this;
    if (holds.isHolding) return holds.behindTheOthers(() => this.route(request, isExecAhead));
    const traits = traitsOf(request.name);
    if (!traits.isBarrier || LISTS_KEYS.has(request.name)) this.noteCall();
    if (!this.needsDescription(request, traits)) return this.dispatch(request, traits, isExecAhead);
    const { scope, caller } = this.session;
    const slot = slotOf(scope.keysOf(request, traits)[0]!);
    const asked = scope.unknownCommands.ask(caller.connection, slot, request.name);
    this.holdUntil(asked, () => this.dispatch(request, traits, isExecAhead));
  }

  /** An unknown command has an argument in scope, and only the server can say whether that is a key. */
  private needsDescription(request: Pick<Request<Raw>, 'name' | 'args'>, traits: Traits): boolean {
    if (traits.isKnown) return false;
    const { scope } = this.session;
    return !scope.unknownCommands.isDescribed(request.name) && scope.keysOf(request, traits).length > 0;
  }

  /** Holds back every later command until `work` has ended and `next` has had its result, or its error. */
  private holdUntil<Result>(work: Promise<Result>, next: (outcome: Result | Error) => void): void {
    const end = this.holds.begin();
    let ended: { outcome: Result | Error } | undefined;
    this.holds.when(
      () => ended !== undefined,
      () => next(ended!.outcome),
    );
    const settle = (outcome: Result | Error): void => {
      ended = { outcome };
      end();
    };
    work.then(settle, settle);
  }

  private dispatch(request: Request<Raw>, traits: Traits, isExecAhead: boolean): void {
    const { name } = request;
    const { session, holds } = this;
    if (this.transaction || (name === 'MULTI' && request.args.length === 0)) {
      return this.queue(request, isExecAhead);
    }
    // It may read the key of any other call, so it runs alone.
    if (traits.isSort && isPatternSort(request, session.scope)) {
      return holds.whenIdle(() =>
        this.holdUntil(runPatternSort(session, request), (reply) => request.answer(reply)),
      );
    }
    if (traits.isBarrier) {
      return LISTS_KEYS.has(name)
        ? holds.when(
            () => holds.underWay === this.listings,
            () => this.listKeys(request),
          )
        : holds.whenIdle(() => (name === 'RESET' && session.watches.forget(), request.passThrough()));
    }
    // The EXEC of an earlier transaction may not have left yet, and would use it up.
    if (name === 'WATCH' && this.transactions > 0) {
      return holds.when(
        () => this.transactions === 0,
        () => this.route(request),
      );
    }
    if (this.meetsPin([request])) {
      return holds.when(
        () => !this.meetsPin([request]),
        () => this.route(request),
      );
    }
    const keys = session.scope.keysOf(request, traits);
    if (keys.length > 0) return this.onKeys(request, traits, keys);
    if (name === 'WATCH') session.watches.add(allKeysOf(request));
    else if (name === 'UNWATCH') session.watches.forget();
    request.passThrough();
  }

  private meetsPin(requests: readonly Pick<Request<Raw>, 'name' | 'args'>[]): boolean {
    return this.holds.hasPins && this.holds.isPinned(requests.flatMap(allKeysOf));
  }

  /**
   * A call on several keys may be refused for one of them, and must not be overtaken on another meanwhile. Keys
   * outside the scope have no lanes, and a native call does not close those of the others.
   */
  private pinsFor(requests: readonly Request<Raw>[], inScope: Bytes[]): Bytes[] | undefined {
    const { connection } = this.session.caller;
    const all = [...new Set(requests.flatMap(allKeysOf))];
    if (all.length === 1) return undefined;
    const mayBeNative = inScope.every((key) => peekLayout(connection, key) === null);
    // No fence refuses an MGET, so one that goes at once is never repeated.
    if (
      mayBeNative &&
      requests[0]!.name === 'MGET' &&
      inScope.every((key) => Lane.isOpen(connection, key, ON_PLAIN))
    ) {
      return undefined;
    }
    return mayBeNative ? all : all.filter((key) => !this.session.scope.includes(key));
  }

  private listKeys(request: Request<Raw>): void {
    const end = this.holds.begin();
    const answer = (reply: Raw | Error): void => (request.answer(reply), this.listings--, end());
    this.listings++;
    listKeysAsPlain(this.session, request).then(answer, answer);
  }

  onKeys(request: Request<Raw>, traits: Traits, keys: Bytes[]): void {
    const { session, holds } = this;
    const { caller, wire } = session;
    const hasSeveral = traits.keys!(request.args).length > 1;
    const end = holds.begin(hasSeveral ? this.pinsFor([request], keys) : undefined, keys);
    if (!this.isForTable(request, traits, keys)) {
      const job = new CommandJob(session, request, traits, keys);
      const start = (onEnd: () => void): void => new JobRun(caller.connection, job, onEnd).enter();
      return job.looksFirst ? holds.behind(end, start) : start(end);
    }
    const answer = (reply: Raw | Error): void => (request.answer(reply), end());
    submit(
      caller,
      request.name,
      argumentsOf(request),
      (reply, shape) => answer(wire.encode(reply, shape)),
      answer as (error: unknown) => void,
    );
  }

  private isForTable({ name, args }: Request<Raw>, { command, type }: Traits, keys: Bytes[]): boolean {
    if (!command || leavesScope(name, args, this.session.scope)) return false;
    const { caller, scope } = this.session;
    const { connection } = caller;
    for (const key of keys) if (peekLayout(connection, key) !== null) return true;
    if (command.effect !== 'grow') return SCANS_A_KEY.has(name) && isOwnCursor(String(args[1]));
    return (
      scope.creation !== undefined || keys.some((key) => rememberedCreation(connection, key, type!.name))
    );
  }

  /** The server sees a transaction only once it is whole, since keyshard's own commands would fall into it. */
  private queue(request: Request<Raw>, isExecAhead: boolean): void {
    const { session } = this;
    const { wire } = session;
    const { name } = request;
    const open = this.transaction;
    if (!open) {
      this.transaction = { requests: [request], verdicts: [] };
      return isExecAhead ? undefined : request.answer(status(wire, 'OK'));
    }
    if (name === 'MULTI' || name === 'WATCH') return this.refuseInside(open, request);
    if (name === 'EXEC' && request.args.length === 0) return this.exec(open, request);
    if (name === 'DISCARD' || name === 'QUIT' || name === 'RESET') {
      this.discard(open);
      return name === 'DISCARD' ? request.answer(status(wire, 'OK')) : this.route(request);
    }
    open.requests.push(request);
    if (isExecAhead) return;
    // DISCARD would end a WATCH, and a cluster has no one server to ask.
    if (session.watches.isAny || session.caller.connection.isCluster) {
      return request.answer(status(wire, 'QUEUED'));
    }
    // A user who may not send MULTI has just had the command run, as in Redis. It must not run again.
    this.askServer(
      open,
      request,
      'DISCARD',
      ([begun, reply]) => begun instanceof Error || reply instanceof Error,
    );
  }

  /** Redis goes on with the transaction and Valkey dooms it, so the server is asked, unless that would end a WATCH. */
  private refuseInside(open: OpenTransaction<Raw>, request: Request<Raw>): void {
    const { watches } = this.session;
    const { name } = request;
    if (watches.isAny) {
      return request.answer(
        new CommandError(
          name === 'MULTI' ? 'ERR MULTI calls can not be nested' : 'ERR WATCH inside MULTI is not allowed',
        ),
      );
    }
    this.askServer(open, request, 'EXEC', ([, , outcome]) => outcome instanceof Error);
  }

  /** Answers `request` as the server does in a transaction that holds nothing else. */
  private askServer(
    open: OpenTransaction<Raw>,
    request: Request<Raw>,
    ending: 'DISCARD' | 'EXEC',
    dooms: (replies: (Raw | Error)[]) => boolean,
  ): void {
    const { wire } = this.session;
    const trial = wire.sendTogether([
      wire.request('MULTI', []),
      wire.request(request.name, argumentsOf(request), request.name),
      wire.request(ending, []),
    ]);
    open.verdicts.push(
      trial.then(
        (replies) => (request.answer(replies[1] as Raw | Error), dooms(replies)),
        (error: Error) => (request.answer(error), true),
      ),
    );
  }

  private discard({ requests }: OpenTransaction<Raw>): void {
    const { session } = this;
    this.transaction = undefined;
    requests.forEach((request, at) => request.answer(status(session.wire, at === 0 ? 'OK' : 'QUEUED')));
    if (session.watches.isAny) session.watches.unwatch().catch(() => undefined);
  }

  private execWithSorts(open: OpenTransaction<Raw>, exec: Request<Raw>): void {
    const { session } = this;
    this.holdUntil(assertSortsMayRun(session, open.requests), (refusal) => {
      if (refusal) {
        this.discard(open);
        return exec.answer(refusal);
      }
      const requests = withSortsInScripts(session, [...open.requests, exec]);
      this.exec({ requests: requests.slice(0, -1), verdicts: [] }, requests.at(-1)!);
    });
  }

  private exec(open: OpenTransaction<Raw>, exec: Request<Raw>): void {
    if (open.verdicts.length > 0) {
      const end = this.holds.begin();
      const verdicts = Promise.all(open.verdicts.splice(0));
      let isDoomed: boolean | undefined;
      this.holds.when(
        () => isDoomed !== undefined,
        () =>
          isDoomed ? (this.discard(open), exec.answer(new CommandError(ABORTED))) : this.exec(open, exec),
      );
      return void verdicts.then((refused) => ((isDoomed = refused.includes(true)), end()));
    }
    if (open.requests.some((request) => isPatternSort(request, this.session.scope))) {
      return this.holds.whenIdle(() => this.execWithSorts(open, exec));
    }
    if (this.meetsPin(open.requests)) {
      return this.holds.when(
        () => !this.meetsPin(open.requests),
        () => this.exec(open, exec),
      );
    }
    const { session } = this;
    const requests = [...open.requests, exec];
    const keys = [
      ...new Set(requests.flatMap((request) => session.scope.keysOf(request, traitsOf(request.name)))),
    ];
    const watched = session.watches.isAny ? session.watches.endAt(requests.flatMap(allKeysOf)[0]) : [];
    this.transaction = undefined;
    if (keys.length === 0) {
      return void session.wire.sendTogether(requests).then(
        (replies) => replies.forEach((reply, at) => requests[at]!.answer(reply)),
        (error: Error) => requests.forEach((request) => request.answer(error)),
      );
    }
    const job = new TransactionJob(session, requests, keys, watched);
    const leave = this.holds.begin(this.pinsFor(requests, keys), keys);
    const end = (): void => (this.transactions--, leave());
    this.transactions++;
    if (job.runsAsCalls()) return void job.runAsCalls().then(end);
    const start = (onEnd: () => void): void =>
      new JobRun(session.caller.connection, job, onEnd, job.toCreate.length === 0).enter();
    // Another EXEC must not use up the WATCH first.
    if (watched.length > 0) this.holds.behind(end, start);
    else start(end);
  }
}
