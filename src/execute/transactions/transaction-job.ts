import type { Collection } from '../../collections/collection';
import { reloadLayout } from '../../collections/layout-cache';
import { collectionAt } from '../../commands/command';
import { traitsOf } from '../../commands/traits';
import { hasCode, messageOf } from '../../errors';
import { RELOAD } from '../../protocol/lua';
import { isRefusal, staleLayout } from '../../protocol/move';
import { DENIED } from '../../protocol/together/core';
import { isTogether } from '../../protocol/together/request';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { outlastingSlotMigration } from '../../redis/connection';
import { CommandError, isReplyError, isSlotMigrating } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import type { Outgoing, Request } from '../../redis/transport';
import { mayRepeatWithRoom } from '../full-server';
import { ABORTED, type Expectation, resultsIn, sendIfExpected } from '../guards';
import { AGAIN, type Attempt, type Job, type Places, planOnPlain } from '../job-task';
import { noteReachedKeys, reportIfUnsupported } from '../note-taking';
import { assertSortMayRun } from '../pattern-sorts';
import { ALONE, type TurnControl } from '../scheduler/task';
import { noteTransactionOn, planForScript } from '../script-choice';
import type { Session } from '../session';
import { examine, type Examined, markSurvivors, stepsOf } from './classify';
import { runOnCluster } from './on-cluster';
import { scriptOnPlainKey } from './on-one-plain-key';
import { contentsOf, resultsOf } from './portions';
import { type Portion, sharedOut } from './steps';
import type { Transaction } from './transaction';

function ignoreWrongType(error: unknown): void {
  if (!hasCode(error, 'WRONG_TYPE')) throw error;
}

/**
 * Which of the application's commands gets the error when Redis refuses to queue a portion. It is the one that Redis
 * would have refused: the first that needs memory, or else the first that writes.
 */
function blamedIn<Raw>({ steps }: Portion<Raw>): Request<Raw> {
  const requests = steps.map(({ request }) => request);
  const growing = requests.find(({ name }) => traitsOf(name).command?.effect === 'grow');
  return growing ?? requests.find(({ name }) => traitsOf(name).writes) ?? requests[0]!;
}

/** Runs a transaction of which some keys may be sharded. */
export class TransactionJob<Raw> implements Job {
  readonly writes = true;
  keys: readonly Bytes[];
  /**
   * The user may be denied the guard. The job then sends a WATCH of its own ahead of the transaction, so no other
   * call may send an EXEC meanwhile.
   */
  readonly looksAhead: boolean;
  private readonly keysRead: readonly Bytes[];
  /** The keys on which the application's own WATCH is in force. They are known once its turn has come. */
  private watched: readonly Bytes[] | undefined;
  private isPrepared: boolean;
  private hasCreatedKeys = false;
  private timesAborted = 0;
  /** The notes that are being written. The application's answer waits for them. */
  private readonly notes: Promise<unknown>[] = [];

  /**
   * `allKeys` are all the transaction's keys, in scope or not. Each of `verdicts` resolves to true if a command was
   * refused as it was queued, which dooms the transaction.
   */
  constructor(
    private readonly session: Session<Raw>,
    private readonly transaction: Transaction<Raw>,
    private readonly allKeys: readonly Bytes[],
    private readonly verdicts: readonly Promise<boolean>[],
  ) {
    this.keys = allKeys.filter((key) => session.scope.includes(key));
    this.keysRead = transaction.keysRead(allKeys);
    this.looksAhead = !session.guardRights.areKnownFor(this.keysRead);
    this.isPrepared = verdicts.length === 0 && transaction.sorts.size === 0 && this.undescribed.length === 0;
  }

  preparation(): (() => Promise<unknown>) | undefined {
    const { watches } = this.session;
    if (!this.watched) {
      this.watched = watches.endAt(this.allKeys[0]);
      this.noteReachedKeys();
      const steps = watches.takeLastSteps(this.watched);
      if (steps.length > 0) return () => Promise.all(steps.map((step) => step()));
    }
    return this.isPrepared ? undefined : () => this.prepare();
  }

  onPlain(): Attempt {
    if (this.looksAhead) return this.creatingKeys() ?? { plan: ALONE, run: () => this.runOnPlain() };
    return (
      this.creatingKeys() ?? {
        plan: planOnPlain(this.keys, this.allKeys.length),
        run: (turn) => {
          const answering = this.runOnPlain();
          turn.sent();
          return answering;
        },
      }
    );
  }

  onSharded(places: Places): Attempt {
    const layout = places.get(this.keys[0]!);
    const isUnwatched = !this.isUnderWatch && !this.looksAhead;
    const mayOverlap = layout && this.allKeys.length === 1 && isUnwatched && isTogether(layout);
    // A fence that refuses one script refuses the later ones too.
    const group = mayOverlap ? planForScript(layout).leads : undefined;
    const run = (turn: TurnControl): Promise<unknown> => this.runOnShards(turn, places, group);
    return this.creatingKeys(places) ?? { plan: { follows: group }, run };
  }

  mayBeFence(error: unknown): boolean {
    // A transaction on keys in several slots fails on plain keys, but may work if one of them is sharded.
    return this.keys.length > 0 && (isRefusal(error) || messageOf(error).includes('same slot'));
  }

  fail(error: unknown): void {
    // As after any EXEC, no WATCH stays in force.
    if (this.isUnderWatch) void this.session.watches.unwatchAt(this.watched![0]!);
    reportIfUnsupported(this.session, this.transaction.body, error, () =>
      this.transaction.finish(error as Error),
    );
  }

  private get isUnderWatch(): boolean {
    return this.watched!.length > 0;
  }

  /** The names of its unknown commands that seem to name a key in scope. */
  private get undescribed(): Keyword[] {
    const { scope } = this.session;
    const commands = this.transaction.body.filter((request) => {
      const traits = traitsOf(request.name);
      if (traits.isKnown || scope.unknownCommands.isDescribed(request.name)) return false;
      return scope.keysOf(request, traits).length > 0;
    });
    return [...new Set(commands.map(({ name }) => name))];
  }

  private async prepare(): Promise<void> {
    const { session, transaction } = this;
    const { scope, caller } = session;
    this.isPrepared = true;
    if ((await Promise.all(this.verdicts)).includes(true)) throw await this.errorOfDoomed();
    for (const name of this.undescribed) {
      await scope.unknownCommands.ask(caller.connection, this.keys[0]!, name);
    }
    this.keys = [
      ...new Set(transaction.body.flatMap((request) => scope.keysOf(request, traitsOf(request.name)))),
    ];
    for (const sort of transaction.sorts) await assertSortMayRun(session, sort);
  }

  /**
   * The error for the EXEC of a doomed transaction. An empty transaction is sent to find it, since Redis may have a
   * reason of its own that comes first, such as a script that keeps it busy.
   */
  private async errorOfDoomed(): Promise<Error> {
    const { relay } = this.session;
    const [, ofExec] = await relay.sendTogether(
      [relay.prepare('MULTI', []), relay.prepare('EXEC', [])],
      undefined,
    );
    return isReplyError(ofExec, 'EXECABORT') ? ofExec : new CommandError(ABORTED);
  }

  /**
   * An attempt that first creates the keys which the transaction would create, and which should be created sharded.
   * Undefined if there are none. Watched keys are left out, since creating one would abort the transaction.
   */
  private creatingKeys(places?: Places): Attempt | undefined {
    if (this.hasCreatedKeys) return undefined;
    const { caller, scope } = this.session;
    const toCreate = this.transaction.body.flatMap(({ name, args }) => {
      const { command, type } = traitsOf(name);
      if (command?.effect !== 'grow' || command.keys || !type || args.length === 0) return [];
      const key = toBytes(args[0]!);
      if (places?.get(key) || !scope.includes(key) || this.watched!.includes(key)) return [];
      const collection = collectionAt(caller, key, type);
      return collection.creation ? [collection] : [];
    });
    return toCreate.length > 0 ? { plan: ALONE, run: () => this.create(toCreate) } : undefined;
  }

  /** Runs only once for a transaction: a command of another type in it would delete the empty key again each time. */
  private async create(collections: Collection[]): Promise<typeof AGAIN> {
    this.hasCreatedKeys = true;
    await fanOutOver(collections, (collection) =>
      collection.afterRefusal(null, 'grow').catch(ignoreWrongType),
    );
    return AGAIN;
  }

  private async runOnPlain(): Promise<void> {
    const { session, transaction, keys } = this;
    const isOnOneKey = keys.length === 1 && this.allKeys.length === 1;
    const body = this.examineBody();
    const script = isOnOneKey ? scriptOnPlainKey(session, body, keys[0]!) : undefined;
    if (!script) return this.sendAsItIs(body);
    const replies = await this.send([script.command], undefined);
    if (!replies) return;
    const [reply] = resultsIn(session.relay, replies) ?? [];
    const hasRun = reply !== undefined && !(reply instanceof Error);
    // If Redis turned the script down, the commands are sent as they are, so that Redis says which one it objects to.
    // Under a WATCH that cannot be done, since the first EXEC has used the WATCH up.
    const wasTurnedDown = replies[1] instanceof Error || reply instanceof Error;
    if (hasRun) transaction.finishWith(script.resultsFrom(reply));
    else if (wasTurnedDown && !this.isUnderWatch) await this.sendAsItIs(body);
    else transaction.finish(reply instanceof Error ? new CommandError(ABORTED) : replies.at(-1)!);
  }

  private examineBody(): Examined<Raw>[] {
    return this.transaction.body.map((request) => examine(this.session, request));
  }

  private markSurvivors(body: readonly Examined<Raw>[]): void {
    this.notes.push(markSurvivors(this.session, body, this.keys.length === 1 && !this.isUnderWatch));
  }

  private noteReachedKeys(): void {
    for (const request of this.transaction.body) {
      const noting = noteReachedKeys(this.session, request, { isInTransaction: true });
      if (noting) this.notes.push(noting);
    }
  }

  private async sendAsItIs(body: readonly Examined<Raw>[]): Promise<void> {
    const { session, transaction, keys } = this;
    const commands = transaction.body.map((request) => transaction.outgoingFor(request));
    if (keys.length > 0) this.markSurvivors(body);
    const expectation = keys.length > 0 ? { places: new Map(keys.map((key) => [key, null])) } : undefined;
    const replies = expectation
      ? await this.send(commands, expectation)
      : await session.relay.sendTogether([transaction.multi, ...commands, transaction.exec], this.allKeys[0]);
    if (!expectation && this.notes.length > 0) await Promise.all(this.notes);
    if (replies) transaction.answerEach(replies);
  }

  /**
   * Runs the transaction on keys of which some are sharded. If it goes as one script, later scripts of `group` may
   * follow as soon as it has been sent.
   */
  private async runOnShards(turn: TurnControl, places: Places, group: unknown): Promise<typeof AGAIN | void> {
    const { session, transaction } = this;
    const { relay, caller } = session;
    transaction.beginAttempt();
    const body = this.examineBody();
    const steps = await stepsOf(session, body, places);
    if (caller.connection.obeysSlots && steps.some(({ kind }) => kind === 'staged')) {
      const layouts = [...places.values()].filter((place) => place !== null);
      transaction.finishWith(await runOnCluster(session, steps, layouts, this.isUnderWatch));
      return;
    }

    // On a cluster a later move may spread the shards, and has to know of this transaction.
    if (caller.connection.obeysSlots) this.markSurvivors(body);
    const contents = await contentsOf(session, transaction, steps, places);
    const { portions, expectation } = contents;
    const commands = portions.flatMap((portion) => portion.commands);
    const sending = relay.isCluster
      ? outlastingSlotMigration(() => this.send(commands, expectation))
      : this.send(commands, expectation);
    if (group !== undefined && !expectation) {
      const layout = places.get(this.keys[0]!)!;
      noteTransactionOn(layout);
      turn.lead(group);
      if (layout.manifest.phase === 'rest') turn.sent();
    }
    const replies = await sending;
    if (!replies) return;
    const results = resultsIn(relay, replies);
    if (!results) return this.afterAbort(turn, replies, portions);
    if (!expectation && isReplyError(results[0], DENIED)) throw new CommandError(ABORTED);
    transaction.finishWith(await resultsOf(session, contents, results));
  }

  /** For a transaction on sharded keys that the server did not run, for a reason other than their layout. */
  private async afterAbort(
    turn: TurnControl,
    replies: (Raw | Error)[],
    portions: readonly Portion<Raw>[],
  ): Promise<typeof AGAIN | void> {
    const { transaction } = this;
    const { connection } = this.session.caller;
    const errors = replies.filter((reply) => reply instanceof Error);
    // The next attempt keeps to one slot.
    const hasJustLearnt = !connection.obeysSlots && errors.some((error) => connection.learnsOfSlots(error));
    if (hasJustLearnt && !this.isUnderWatch) throw staleLayout();
    this.timesAborted++;
    const mayRepeat = await mayRepeatWithRoom(connection, turn, errors[0], this.timesAborted);
    if (mayRepeat && !this.isUnderWatch) return AGAIN;
    sharedOut(replies.slice(1), portions).forEach((own, at) => {
      const failure = own.find((reply) => reply instanceof Error);
      if (failure) blamedIn(portions[at]!).answer(failure);
    });
    transaction.finish(replies.at(-1)!);
  }

  /**
   * Sends `commands` between the MULTI and the EXEC. With an `expectation` they go behind a guard. Without one they
   * must be a single script, which checks its own keys. Resolves to the server's replies, or to undefined if the
   * application has been answered already.
   */
  private async send(
    commands: readonly Outgoing<Raw>[],
    expectation: Expectation | undefined,
  ): Promise<(Raw | Error)[] | undefined> {
    const { session, transaction, isUnderWatch, keysRead, looksAhead } = this;
    const whole = [transaction.multi, ...commands, transaction.exec];
    try {
      if (expectation) {
        return await sendIfExpected(session, expectation, whole, { isUnderWatch, keysRead, looksAhead });
      }
      const replies = await session.relay.sendTogether(whole, this.keys[0]);
      const [result] = resultsIn(session.relay, replies) ?? [];
      if (isReplyError(result, RELOAD)) throw result;
      const migrating = replies.find((reply) => reply instanceof Error && isSlotMigrating(reply));
      if (migrating instanceof Error) throw isUnderWatch ? staleLayout() : migrating;
      return replies;
    } catch (error) {
      if (!isUnderWatch || !isRefusal(error)) throw error;
      // That EXEC has used up the WATCH, so the application must start again, as if a watched key had changed.
      await fanOutOver(this.keys, (key) => reloadLayout(session.caller.connection, key));
      transaction.finish(session.relay.replies.list(null));
      return undefined;
    } finally {
      if (this.notes.length > 0) await Promise.all(this.notes);
    }
  }
}
