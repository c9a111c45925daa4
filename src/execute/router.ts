import { peekLayout } from '../collections/layout-cache';
import { LISTS_KEYS } from '../commands/command-lists';
import { reachOf, type Traits, traitsOf } from '../commands/traits';
import { collectorOf } from '../protocol/collector/collector';
import type { Bytes } from '../redis/bytes';
import { Connection } from '../redis/connection';
import { passThrough } from '../redis/pass-through';
import type { CommandWords, Interceptor, Relay, Request } from '../redis/transport';
import { CallOrder } from './call-order';
import { CommandJob, tableCallFor } from './command-job';
import { GuardRights } from './guard-rights';
import { JobTask } from './job-task';
import { listKeysAsPlain } from './key-listing';
import { isNoteOfReachedKeysDue } from './note-taking';
import { maySendExec } from './on-plain-keys';
import { isPatternSort, runPatternSort } from './pattern-sorts';
import type { Sequence } from './scheduler/sequence';
import type { Task } from './scheduler/task';
import type { Scope } from './scope';
import { isListingScript } from './scripts/script-call';
import { askWhichExist, isScriptExists, noteScripts, scriptOf } from './scripts/user-script';
import type { FrontEnd, Session } from './session';
import { answering, sending } from './simple-tasks';
import { Transactions } from './transactions/transactions';
import { Watches } from './watches';

function distinct(keys: Bytes[]): Bytes[] {
  return keys.length > 1 ? [...new Set(keys)] : keys;
}

/**
 * Takes the commands of one drop-in client, or of one client of the proxy. A command that names no key in scope goes
 * straight through, unless it has to wait for an earlier one. Any other command becomes a task for the scheduler.
 */
export class Router<Raw> implements Interceptor<Raw> {
  readonly session: Session<Raw>;
  private readonly order: CallOrder;
  private readonly transactions: Transactions<Raw>;

  constructor(relay: Relay<Raw>, scope: Scope, frontEnd?: FrontEnd) {
    const connection = Connection.over(relay);
    this.session = {
      relay,
      scope,
      caller: scope.callerOn(connection),
      watches: new Watches(relay),
      guardRights: new GuardRights(scope),
      frontEnd,
    };
    this.order = new CallOrder(connection);
    this.transactions = new Transactions(this.session, this.order);
  }

  letsPass(command: CommandWords): boolean {
    const { order } = this;
    const { scope, frontEnd } = this.session;
    const traits = traitsOf(command.name);
    if (!traits.keys && (frontEnd?.objectionTo(command) || frontEnd?.runs(command))) return false;
    if (traits.concernsScripts) {
      noteScripts(command);
      if (isScriptExists(command) || this.reachesUndeclaredKeys(command)) return false;
    }
    if (traits.isAlwaysTaken || this.transactions.isOpen || !order.isClearFor(reachOf(command, traits))) {
      return false;
    }
    if (traits.isSort && isPatternSort(command, scope)) return false;
    for (const key of scope.possibleKeysOf(command, traits)) {
      if (scope.includes(key) || order.isBusy(key)) return false;
    }
    return true;
  }

  notePassed({ name }: CommandWords): void {
    this.noteCall(traitsOf(name));
  }

  noteWatchesLost(): void {
    this.session.watches.forget();
  }

  letsAllPass(commands: readonly CommandWords[]): boolean {
    const isFrame = ({ name }: CommandWords): boolean => name === 'MULTI' || name === 'EXEC';
    return commands.every((command) =>
      isFrame(command) ? this.transactions.mayPass : this.letsPass(command),
    );
  }

  take(request: Request<Raw>): void {
    this.admit(request, undefined, false);
  }

  takeAll(requests: readonly Request<Raw>[], origin: 'one pipeline' | 'separate calls'): void {
    this.admitAll(requests, origin === 'one pipeline' ? this.newSequence() : undefined);
  }

  newSequence(): Sequence | undefined {
    return this.order.newSequence();
  }

  /** Takes requests that came together. With a `sequence`, they take effect in order, after its earlier commands. */
  admitAll(requests: readonly Request<Raw>[], sequence: Sequence | undefined): void {
    const lastExecAt = requests.findLastIndex(({ name }) => name === 'EXEC');
    const routeEach = (): void => {
      requests.forEach((request, at) => {
        if (!this.passesAtOnce(request, sequence)) this.admit(request, sequence, at < lastExecAt);
      });
    };
    if (sequence) this.order.asOneBatch(routeEach);
    else routeEach();
  }

  whenIdle(step: () => void): void {
    this.order.run(sending(step), { keys: [], reach: 'connection' });
  }

  /** Sends a command of keyshard's own, as the user and on the database that the earlier commands lead to. */
  ask(name: 'PING'): Promise<Raw> {
    return new Promise((resolve) => {
      const send = (): void => resolve(this.session.relay.prepare(name, []).send());
      this.order.run(sending(send), { keys: [], reach: 'keys' });
    });
  }

  /**
   * Sends a request straight through if it may go so, and says whether it did. A command that changes the connection
   * never does, since later commands may have to wait for its reply.
   */
  private passesAtOnce(request: Request<Raw>, sequence: Sequence | undefined): boolean {
    const mayPass = sequence?.isIdle !== false && traitsOf(request.name).reach !== 'connection';
    if (!mayPass || !this.letsPass(request)) return false;
    sequence?.notePassed();
    void passThrough(request);
    this.notePassed(request);
    return true;
  }

  /** `isExecAhead` says that an EXEC follows the request among those that came together with it. */
  private admit(request: Request<Raw>, sequence: Sequence | undefined, isExecAhead: boolean): void {
    const traits = traitsOf(request.name);
    if (traits.concernsScripts) {
      noteScripts(request);
      scriptOf(this.session.relay, request);
    }
    if (!this.transactions.takes(request, sequence, isExecAhead)) this.giveTurn(request, traits, sequence);
    this.noteCall(traits);
  }

  private giveTurn(request: Request<Raw>, traits: Traits, sequence: Sequence | undefined): void {
    const { session } = this;
    const keys = distinct(session.scope.possibleKeysOf(request, traits));
    const inScope = keys.filter((key) => session.scope.includes(key));
    if (traits.isSort && isPatternSort(request, session.scope)) {
      // The sort's patterns may lead to the key of any other call, so it runs alone.
      const sort = answering(request, () => runPatternSort(session, request));
      this.order.run(sort, { keys, reach: 'connection', sequence });
      return;
    }
    const watches =
      traits.watches ?? (inScope.length > 0 && maySendExec(session, request, traits) ? 'uses' : undefined);
    this.order.run(this.taskFor(request, traits, keys, inScope), {
      keys,
      reach: reachOf(request, traits),
      watches,
      sequence,
    });
  }

  private taskFor(request: Request<Raw>, traits: Traits, keys: Bytes[], inScope: Bytes[]): Task {
    const { session } = this;
    if (inScope.length > 0 || (traits.concernsScripts && this.reachesUndeclaredKeys(request))) {
      if (this.isKnownSharded(traits, keys)) {
        return tableCallFor(session, request, traits, inScope);
      }
      return new JobTask(session.caller.connection, new CommandJob(session, request, traits, inScope, keys));
    }
    if (LISTS_KEYS.has(request.name)) return answering(request, () => listKeysAsPlain(session, request));
    if (isScriptExists(request)) return answering(request, () => askWhichExist(session.relay, request));
    return sending(() => {
      if (traits.watches === 'begins') session.watches.add(keys);
      if (traits.watches === 'ends') session.watches.forget();
      return this.sendOn(request);
    });
  }

  /** Sends a command that names no key in scope. It gives a promise if later commands must wait for the reply. */
  private sendOn(request: Request<Raw>): Promise<void> | undefined {
    const { session } = this;
    const { frontEnd } = session;
    const answer = (reply: Raw | Error): void => request.answer(reply);
    if (frontEnd?.runs(request)) return frontEnd.run(session, request).then(answer, answer);
    const refusal = frontEnd?.objectionTo(request);
    if (!refusal) return passThrough(request);
    answer(refusal);
    return undefined;
  }

  /** Whether a script needs keyshard even if it names no key in scope. */
  private reachesUndeclaredKeys(script: CommandWords): boolean {
    return isListingScript(this.session, script) || isNoteOfReachedKeysDue(this.session, script);
  }

  /**
   * Whether a command of the table is on one key that is not taken to be plain. It then needs no job: a table call is
   * right whatever becomes of the key before its turn.
   */
  private isKnownSharded({ command }: Traits, keys: Bytes[]): boolean {
    if (!command || command.keys || this.order.isChangingSettings) return false;
    return peekLayout(this.session.caller.connection, keys[0]!) !== null;
  }

  /**
   * Lets the collector start a round, since calls are what drives it. A command that changes the connection starts
   * none, because the collector's commands may not be allowed after it. The same goes for a guard, so the rights that
   * were seen for guards are forgotten.
   */
  private noteCall({ reach }: Traits): void {
    const { caller, scope, guardRights } = this.session;
    if (reach === 'connection') guardRights.forget();
    else collectorOf(caller.connection).noteCall(scope.literalStarts);
  }
}
