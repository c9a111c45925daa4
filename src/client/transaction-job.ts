import type { Collection } from '../collections/collection';
import { deleteIfEmpty } from '../collections/emptiness';
import { NOT_LOADED, peekLayout, reloadLayout } from '../collections/layout-cache';
import { collectionAt } from '../commands/command';
import { submit } from '../execute/execute';
import { prepare, typeOfCommand } from '../commands/table';
import { hasCode, messageOf } from '../errors';
import { collectorOf } from '../protocol/collector/collector';
import { isRefusal, staleLayout } from '../protocol/move';
import { sum } from '../quantities';
import { type Bytes, toBytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import { isOnOneField, runOnCluster } from './cluster-transaction';
import type { Session } from './command-job';
import { LOSES_LAYOUTS } from './command-lists';
import { sendIfExpected } from './guards';
import type { Job, Overlap, Places } from './job';
import { argumentsOf, type Request, status } from './request';
import { stageable, stageAll } from './staged-calls';
import { traitsOf } from './traits';
import {
  asResult,
  endedMeanwhile,
  isMalformed,
  refused,
  resultOf,
  runByItself,
  sharedOut,
  type Step,
} from './transaction-steps';

function unlessWrongType(error: unknown): null {
  if (!hasCode(error, 'WRONG_TYPE')) throw error;
  return null;
}

/** A transaction, from its MULTI to its EXEC, of which some keys may be sharded. */
export class TransactionJob<Raw> implements Job {
  private readonly body: Request<Raw>[];
  private readonly hasWatch: boolean;
  private hasCreated = false;
  private timesAborted = 0;

  /** `watched` are the keys on which the application's own WATCH is in force. */
  constructor(
    private readonly session: Session<Raw>,
    private readonly requests: readonly Request<Raw>[],
    readonly keys: readonly Bytes[],
    private readonly watched: readonly Bytes[],
  ) {
    this.body = requests.slice(1, -1);
    this.hasWatch = watched.length > 0;
  }

  get mayOverlap(): boolean {
    const isSteady = ({ name, args }: Request<Raw>): boolean => {
      const { command } = traitsOf(name);
      return (
        command !== undefined &&
        !command.keys &&
        toBytes(args[0] ?? '') === this.keys[0] &&
        !(command.effect === 'shrink' && typeOfCommand(name))
      );
    };
    return !this.hasWatch && !this.session.caller.connection.obeysSlots && this.body.every(isSteady);
  }

  /** The keys that it would create, and that should be created sharded. Doing that to a watched key would abort it. */
  get toCreate(): Collection[] {
    const { caller } = this.session;
    return this.body.flatMap(({ name, args }) => {
      const { command } = traitsOf(name);
      const type = command?.effect === 'grow' && !command.keys && args.length > 0 && typeOfCommand(name);
      const collection = type && collectionAt(caller, toBytes(args[0]!), type);
      const isDue = collection && collection.creation && collection.peek() === null;
      return isDue && !this.watched.includes(collection.name) ? [collection] : [];
    });
  }

  async onPlain(): Promise<void> {
    // Only once: its command of another type would delete the empty key again.
    const toCreate = this.hasCreated ? [] : this.toCreate;
    if (toCreate.length > 0) {
      this.hasCreated = true;
      const places = await fanOutOver(toCreate, (collection) =>
        collection.afterRefusal(null, 'grow').catch(unlessWrongType),
      );
      if (places.some(Boolean)) throw staleLayout();
    }
    this.markSurvivors();
    const replies = await this.send(new Map(this.keys.map((key) => [key, null])), this.requests);
    replies?.forEach((reply, at) => this.requests[at]!.answer(reply));
  }

  /** On a cluster, one command on a field and TTL commands are separate calls anyway, so they need not wait for others. */
  runsAsCalls(): boolean {
    const { caller } = this.session;
    const layout =
      caller.connection.obeysSlots && !this.hasWatch && peekLayout(caller.connection, this.keys[0]!);
    if (!layout || layout === NOT_LOADED) return false;
    const calls = this.body.map((request) => {
      const [args, { command }] = [argumentsOf(request), traitsOf(request.name)];
      return command && args[0] === layout.key.name
        ? stageable(caller, request.name, args, layout)
        : undefined;
    });
    return sum(calls.map((call) => (call && !(call instanceof Error) ? call.fields.length : Infinity))) <= 1;
  }

  async runAsCalls(): Promise<void> {
    const { caller, wire } = this.session;
    const run = (request: Request<Raw>): Promise<Raw> =>
      new Promise((resolve, reject) =>
        submit(
          caller,
          request.name,
          argumentsOf(request),
          (reply, shape) => resolve(wire.encode(reply, shape)),
          reject,
        ),
      );
    await Promise.all(
      this.body.map((request) => run(request).catch((error: unknown) => asResult(error))),
    ).then(
      (results) => this.finish(wire.list(results)),
      (error: unknown) => this.fail(error),
    );
  }

  mayBeFence(error: unknown): boolean {
    return isRefusal(error) || /same slot/.test(messageOf(error));
  }

  async onSharded(places: Places, overlap?: Overlap): Promise<void> {
    const { caller, wire } = this.session;
    const steps = await this.stepsIn(places);
    if (caller.connection.obeysSlots) {
      return this.finish(await runOnCluster(this.session, steps, this.hasWatch));
    }
    const plans = await stageAll(steps.flatMap(({ call }) => (call ? [call] : [])));
    const pieces = steps.map(({ request, call, failure }) =>
      call
        ? plans.get(call)!.pieces.map(({ name, args }) => wire.request(name, args))
        : failure
          ? []
          : [request],
    );
    const sent = this.send(places, [this.requests[0]!, ...pieces.flat(), this.requests.at(-1)!]);
    overlap?.begin();
    const replies = await sent;
    if (!replies) return;
    // Nothing has been applied, and the next attempt keeps to one slot.
    if (
      !this.hasWatch &&
      replies.at(-1) instanceof Error &&
      replies.some((reply) => caller.connection.learnsOfSlots(reply))
    ) {
      throw staleLayout();
    }
    const outcome = replies.at(-1)!;
    const items = outcome instanceof Error ? null : wire.itemsOf(outcome);
    if (!items) {
      const mayRepeat = !this.hasWatch && (overlap?.end() ?? true);
      const error = replies.find((reply) => reply instanceof Error);
      const hasRoomNow = await collectorOf(caller.connection).makeRoomAfter(error, ++this.timesAborted);
      if (mayRepeat && hasRoomNow) throw staleLayout();
      sharedOut(replies.slice(1), pieces).forEach((own, step) => {
        const failure = own.find((reply) => reply instanceof Error);
        if (failure) this.body[step]!.answer(failure);
      });
      return this.finish(outcome);
    }
    const replyLists = sharedOut(items, pieces);
    const ended = await endedMeanwhile(steps, replyLists);
    const results: (Raw | Error)[] = [];
    for (const [at, { call, failure }] of steps.entries()) {
      if (!call) results.push(failure ?? replyLists[at]![0]!);
      else if (at >= (ended.get(call.layout) ?? Infinity)) results.push(await runByItself(wire, call));
      else results.push(await resultOf(wire, call, plans.get(call)!, replyLists[at]!));
    }
    this.finish(wire.list(results));
  }

  fail(error: unknown): void {
    // As after any EXEC, no WATCH stays in force.
    if (this.hasWatch) {
      this.session.wire
        .request('UNWATCH', [])
        .send()
        .catch(() => undefined);
    }
    this.finish(error as Error);
  }

  /** A rehearsal lists the others. */
  private markSurvivors(): void {
    const { caller, scope } = this.session;
    const fieldLists = this.body.map((request) => {
      const traits = traitsOf(request.name);
      if (!traits.command || scope.keysOf(request, traits).length === 0) return undefined;
      try {
        return prepare(caller, request.name, argumentsOf(request)).staging?.fields;
      } catch {
        // It fails on any key.
        return [];
      }
    });
    const fits =
      !caller.connection.obeysSlots || (this.keys.length === 1 && !this.hasWatch && isOnOneField(fieldLists));
    this.body.forEach((request, at) => fits && fieldLists[at] && request.markSurviving());
  }

  /** Undefined if the application has had its answer. */
  private async send(
    places: Places,
    transaction: readonly Request<Raw>[],
  ): Promise<(Raw | Error)[] | undefined> {
    const { wire } = this.session;
    try {
      return await sendIfExpected(this.session, places, transaction, this.hasWatch);
    } catch (error) {
      if (!this.hasWatch || !isRefusal(error)) throw error;
      // That EXEC has used up the WATCH, so the application must start again, as if a watched key had changed.
      await fanOutOver(this.keys, (key) => reloadLayout(this.session.caller.connection, key));
      return void this.finish(wire.list(null));
    }
  }

  private async stepsIn(places: Places): Promise<Step<Raw>[]> {
    const { caller, scope } = this.session;
    const steps: Step<Raw>[] = [];
    let before: Request<Raw> | undefined;
    for (const request of this.body) {
      const { name } = request;
      if (LOSES_LAYOUTS.has(name)) before ??= request;
      const traits = traitsOf(name);
      const layout = scope
        .keysOf(request, traits)
        .map((key) => places.get(key))
        .find(Boolean);
      if (!layout) {
        steps.push({ request });
        continue;
      }
      // After such a command the layout may be another database's, or gone.
      if (before) throw refused(name, layout.key.name, `cannot follow ${before.name} in a transaction`);
      const call = traits.command && stageable(caller, name, argumentsOf(request), layout);
      // With the wrong number of arguments, the server itself will abort the transaction.
      if (call instanceof Error) steps.push(isMalformed(request) ? { request } : { request, failure: call });
      else if (call) steps.push({ request, call });
      else {
        // A cached layout may be out of date.
        const isOtherType = (typeOfCommand(name)?.name ?? layout.manifest.type) !== layout.manifest.type;
        const now = await (isOtherType || traits.takesEmptyName
          ? deleteIfEmpty(layout.key)
          : reloadLayout(caller.connection, layout.key.name));
        throw now.stored === layout.stored
          ? refused(name, layout.key.name, 'cannot be part of a transaction on it')
          : staleLayout();
      }
    }
    return steps;
  }

  private finish(outcome: Raw | Error): void {
    const { wire } = this.session;
    this.requests[0]!.answer(status(wire, 'OK'));
    for (const request of this.body) request.answer(status(wire, 'QUEUED'));
    this.requests.at(-1)!.answer(outcome);
  }
}
