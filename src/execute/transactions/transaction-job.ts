import type { Collection } from '../../collections/collection';
import { reloadLayout } from '../../collections/layout-cache';
import { collectionAt, type Staged } from '../../commands/command';
import { traitsOf } from '../../commands/traits';
import { hasCode, messageOf } from '../../errors';
import { isRefusal, staleLayout } from '../../protocol/move';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { CommandError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import type { Outgoing } from '../../redis/transport';
import { mayRepeatWithRoom } from '../full-server';
import { resultsIn, sendIfExpected } from '../guards';
import { AGAIN, type Attempt, type Job, type Places, planOnPlain } from '../job-task';
import { assertSortMayRun } from '../pattern-sorts';
import { ALONE, type TurnControl } from '../scheduler/task';
import type { Session } from '../session';
import { markSurvivors, onlyKeepsOrAdds, stepsOf } from './classify';
import { runOnCluster } from './on-cluster';
import { type StageableCall, stageAll } from './staged-calls';
import { ABORTED, endedMeanwhile, resultOf, runByItself, sharedOut, type Step } from './steps';
import type { Transaction } from './transaction';

function ignoreWrongType(error: unknown): void {
  if (!hasCode(error, 'WRONG_TYPE')) throw error;
}

/** Runs a transaction of which some keys may be sharded. */
export class TransactionJob<Raw> implements Job {
  readonly writes = true;
  keys: readonly Bytes[];
  /** The keys on which the application's own WATCH is in force. They are known once its turn has come. */
  private watched: readonly Bytes[] | undefined;
  private isPrepared: boolean;
  private hasCreatedKeys = false;
  private timesAborted = 0;

  /** `allKeys` are in scope or not. Each of `verdicts` is true if the server has refused to queue a command. */
  constructor(
    private readonly session: Session<Raw>,
    private readonly transaction: Transaction<Raw>,
    private readonly allKeys: readonly Bytes[],
    private readonly verdicts: readonly Promise<boolean>[],
  ) {
    this.keys = allKeys.filter((key) => session.scope.includes(key));
    this.isPrepared = verdicts.length === 0 && transaction.sorts.size === 0 && this.undescribed.length === 0;
  }

  preparation(): (() => Promise<void>) | undefined {
    this.watched ??= this.session.watches.endAt(this.allKeys[0]);
    return this.isPrepared ? undefined : () => this.prepare();
  }

  onPlain(): Attempt {
    const toCreate = this.hasCreatedKeys ? [] : this.keysToCreate();
    if (toCreate.length > 0) return { plan: ALONE, run: () => this.create(toCreate) };
    return {
      plan: planOnPlain(this.keys, this.allKeys.length),
      run: (turn) => {
        const answering = this.sendAsItIs();
        turn.sent();
        return answering;
      },
    };
  }

  onSharded(places: Places): Attempt {
    const layout = places.get(this.keys[0]!);
    const mayOverlap =
      layout?.manifest.phase === 'rest' &&
      !this.isUnderWatch &&
      !this.session.caller.connection.obeysSlots &&
      onlyKeepsOrAdds(this.transaction.body, layout.key.name);
    // A fence that refuses one such transaction refuses the later ones too.
    const group = mayOverlap ? layout.manifest : undefined;
    return { plan: { follows: group }, run: (turn) => this.runOnShards(turn, places, group) };
  }

  mayBeFence(error: unknown): boolean {
    // A sharded key's commands may span slots.
    return this.keys.length > 0 && (isRefusal(error) || messageOf(error).includes('same slot'));
  }

  fail(error: unknown): void {
    // As after any EXEC, no WATCH stays in force.
    const unwatch = this.isUnderWatch ? this.session.relay.prepare('UNWATCH', []) : undefined;
    unwatch?.send().catch(() => undefined);
    this.transaction.finish(error as Error);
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
    if ((await Promise.all(this.verdicts)).includes(true)) throw new CommandError(ABORTED);
    for (const name of this.undescribed) {
      await scope.unknownCommands.ask(caller.connection, this.keys[0]!, name);
    }
    this.keys = [
      ...new Set(transaction.body.flatMap((request) => scope.keysOf(request, traitsOf(request.name)))),
    ];
    for (const sort of transaction.sorts) await assertSortMayRun(session, sort);
  }

  /** The keys that it would create, and that should be created sharded. Doing that to a watched key would abort it. */
  private keysToCreate(): Collection[] {
    const { caller, scope } = this.session;
    const watched = new Set(this.watched);
    return this.transaction.body.flatMap(({ name, args }) => {
      const { command, type } = traitsOf(name);
      if (command?.effect !== 'grow' || command.keys || !type || args.length === 0) return [];
      const collection = collectionAt(caller, toBytes(args[0]!), type);
      const isDue = collection.creation !== undefined && scope.includes(collection.name);
      return isDue && !watched.has(collection.name) ? [collection] : [];
    });
  }

  /** It is done only once: a command of another type in the transaction would delete the empty key again. */
  private async create(collections: Collection[]): Promise<typeof AGAIN> {
    this.hasCreatedKeys = true;
    await fanOutOver(collections, (collection) =>
      collection.afterRefusal(null, 'grow').catch(ignoreWrongType),
    );
    return AGAIN;
  }

  private async sendAsItIs(): Promise<void> {
    const { session, transaction, keys } = this;
    const { multi, body, exec } = transaction;
    const commands = [multi, ...body.map((request) => transaction.outgoingFor(request)), exec];
    if (keys.length === 0) {
      transaction.answerEach(await session.relay.sendTogether(commands, this.allKeys[0]));
      return;
    }
    markSurvivors(session, body, keys.length === 1 && !this.isUnderWatch);
    const replies = await this.send(new Map(keys.map((key) => [key, null])), commands);
    if (replies) transaction.answerEach(replies);
  }

  /** Later transactions of `group` may follow this one as soon as it has been sent. */
  private async runOnShards(turn: TurnControl, places: Places, group: unknown): Promise<typeof AGAIN | void> {
    const { session, transaction } = this;
    const { relay, caller } = session;
    const steps = await stepsOf(session, transaction.body, places);
    if (caller.connection.obeysSlots) {
      const layouts = [...places.values()].filter((place) => place !== null);
      transaction.finishWith(await runOnCluster(session, steps, layouts, this.isUnderWatch));
      return;
    }

    const staged = await stageAll(steps.flatMap(({ call }) => call ?? []));
    const commandLists = steps.map((step) => this.commandsFor(step, staged));
    const sending = this.send(places, [transaction.multi, ...commandLists.flat(), transaction.exec]);
    if (group !== undefined) {
      turn.lead(group);
      turn.sent();
    }
    const replies = await sending;
    if (!replies) return;
    const results = resultsIn(relay, replies);
    if (!results) return this.afterAbort(turn, replies, commandLists);
    transaction.finishWith(await this.resultsOf(steps, staged, sharedOut(results, commandLists)));
  }

  private commandsFor(
    { request, call, failure }: Step<Raw>,
    staged: Map<StageableCall, Staged>,
  ): Outgoing<Raw>[] {
    if (failure) return [];
    if (!call) return [this.transaction.outgoingFor(request)];
    return staged.get(call)!.pieces.map(({ name, args }) => this.session.relay.prepare(name, [...args]));
  }

  /** For a transaction on sharded keys that the server did not run, for a reason other than their layout. */
  private async afterAbort(
    turn: TurnControl,
    replies: (Raw | Error)[],
    commandLists: Outgoing<Raw>[][],
  ): Promise<typeof AGAIN | void> {
    const { transaction } = this;
    const { connection } = this.session.caller;
    const errors = replies.filter((reply) => reply instanceof Error);
    // The next attempt keeps to one slot.
    if (!this.isUnderWatch && errors.some((error) => connection.learnsOfSlots(error))) throw staleLayout();
    this.timesAborted++;
    const mayRepeat = await mayRepeatWithRoom(connection, turn, errors[0], this.timesAborted);
    if (mayRepeat && !this.isUnderWatch) return AGAIN;
    sharedOut(replies.slice(1), commandLists).forEach((own, at) => {
      const failure = own.find((reply) => reply instanceof Error);
      if (failure) transaction.body[at]!.answer(failure);
    });
    transaction.finish(replies.at(-1)!);
  }

  private async resultsOf(
    steps: Step<Raw>[],
    staged: Map<StageableCall, Staged>,
    resultLists: (Raw | Error)[][],
  ): Promise<(Raw | Error)[]> {
    const { replies } = this.session.relay;
    const ended = await endedMeanwhile(steps, resultLists);
    const results: (Raw | Error)[] = [];
    for (const [at, { call, failure }] of steps.entries()) {
      const own = resultLists[at]!;
      if (!call) results.push(failure ?? (own[0] as Raw | Error));
      else if (at >= (ended.get(call.layout) ?? Infinity)) results.push(await runByItself(replies, call));
      else results.push(await resultOf(replies, call, staged.get(call)!, own));
    }
    return results;
  }

  /** Resolves to the server's replies, or to undefined if the application has had its answer. */
  private async send(
    places: Places,
    commands: readonly Outgoing<Raw>[],
  ): Promise<(Raw | Error)[] | undefined> {
    const { session } = this;
    try {
      return await sendIfExpected(session, places, commands, this.isUnderWatch);
    } catch (error) {
      if (!this.isUnderWatch || !isRefusal(error)) throw error;
      // That EXEC has used up the WATCH, so the application must start again, as if a watched key had changed.
      await fanOutOver(this.keys, (key) => reloadLayout(session.caller.connection, key));
      this.transaction.finish(session.relay.replies.list(null));
      return undefined;
    }
  }
}
