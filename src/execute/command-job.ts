import { rememberedCreation } from '../collections/layout-cache';
import { isOwnCursor } from '../collections/scan';
import { collectionAt, withMemory } from '../commands/command';
import { BLOCKING_SORTED_SET_POPS, EVALS, SCANS_A_KEY } from '../commands/command-lists';
import type { Traits } from '../commands/traits';
import { messageOf } from '../errors';
import type { Layout } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import { isRefusal } from '../protocol/move';
import { isTogether } from '../protocol/together/request';
import type { Bytes } from '../redis/bytes';
import { isReplyError } from '../redis/failures';
import type { Survival } from '../redis/spelling';
import type { Request } from '../redis/transport';
import { maySendAsItself, sendAsItself } from './as-itself';
import { MAX_SCRIPT_ARGUMENTS } from './guards';
import { type Attempt, groupOf, type Job, type Places, planOnPlain } from './job-task';
import { reportIfUnsupported, withNote } from './note-taking';
import { guardFor, sendGuarded } from './on-plain-keys';
import { leavesScope, runOnSharded } from './on-sharded-keys';
import { ALONE, type Plan, type Task, type TurnControl } from './scheduler/task';
import { isScriptThatSurvives, ScriptCall } from './scripts/script-call';
import { argumentsOf, type Session } from './session';
import { TableCall } from './table-call';
import { watchShards } from './watching-shards';

/** A task for a command of the table, which answers `request` in the application's form. */
export function tableCallFor<Raw>(
  { caller, relay }: Session<Raw>,
  request: Request<Raw>,
  { command }: Traits,
  keysInScope: readonly Bytes[],
): TableCall {
  const task = new TableCall(
    command!.effect,
    (reply, shape) => {
      if (request.answerWith) request.answerWith(reply, shape);
      else request.answer(relay.replies.encode(reply, shape));
    },
    (error) => request.answer(error as Error),
  );
  task.keysInDoubt = keysInScope;
  try {
    task.prepare(withMemory(caller, request.memory), request.name, argumentsOf(request), command);
  } catch (error) {
    task.failWith(error);
  }
  return task;
}

/** One command of the application's, on keys that may be sharded. */
export class CommandJob<Raw> implements Job {
  readonly writes: boolean;
  private knowsKeys: boolean;
  private hasAskedServer = false;
  private expectsKey = false;

  /** `keys` are the command's keys that are in scope, and `allKeys` also has the others. */
  constructor(
    private readonly session: Session<Raw>,
    private readonly request: Request<Raw>,
    private readonly traits: Traits,
    public keys: readonly Bytes[],
    private readonly allKeys: readonly Bytes[],
  ) {
    this.writes = traits.writes;
    this.knowsKeys = traits.isKnown;
  }

  /** Only the server can say which arguments of an unknown command are keys. */
  preparation(): (() => Promise<void>) | undefined {
    const { request, traits } = this;
    const { scope, caller } = this.session;
    if (this.knowsKeys) return undefined;
    if (!this.hasAskedServer && !scope.unknownCommands.isDescribed(request.name)) {
      return () => {
        this.hasAskedServer = true;
        return scope.unknownCommands.ask(caller.connection, this.keys[0]!, request.name);
      };
    }
    this.keys = scope.keysOf(request, traits);
    this.knowsKeys = true;
    return undefined;
  }

  /**
   * Hands the command to the command table, even though its keys are plain, in three cases:
   * - It is a scan with a cursor that keyshard gave out while the key was sharded.
   * - It is a blocking pop, which has to notice if a key is split during the wait.
   * - It may create a key that should be created sharded.
   */
  taskOnPlain(): Task | undefined {
    const { name, args } = this.request;
    const isOwnScan = SCANS_A_KEY.has(name) && isOwnCursor(String(args[1]));
    return isOwnScan || BLOCKING_SORTED_SET_POPS.has(name) || this.createsSharded
      ? this.tableCall()
      : undefined;
  }

  createKeyAhead(): Promise<void> | undefined {
    const { command, type } = this.traits;
    if (!this.createsSharded || command!.keys) return undefined;
    const collection = collectionAt(this.session.caller, this.keys[0]!, type!);
    if (collection.peek() !== null) return Promise.resolve();
    return collection.afterRefusal(null, 'grow').then(
      () => {
        this.expectsKey = true;
      },
      // The call itself will meet the same error.
      () => undefined,
    );
  }

  onPlain(turn: TurnControl): Attempt {
    const { session, request, traits, keys } = this;
    if (keys.length === 0) {
      const unguarded = this.wrappedScript() ?? this.sendingAtOnce(() => request.send());
      return withNote(session, request, keys, 'no shards', unguarded);
    }
    const { survival } = this;
    // An unknown command is not marked, since a server that lacks it would quote the marked spelling in its error.
    if (traits.isKnown) request.markSurviving(survival);
    return withNote(
      session,
      request,
      keys,
      survival,
      this.wrappedScript() ?? this.attemptOnPlain(turn, survival),
    );
  }

  onSharded(places: Places): Attempt | Task {
    const { session, request, traits } = this;
    if (traits.command && !leavesScope(request, session.scope)) return this.tableCall();
    const layouts = [...places.values()].filter((place) => place !== null);
    const attempt = layouts.every(isTogether) ? this.onTogether(places, layouts) : undefined;
    if (attempt) return withNote(session, request, this.keys, 'shards that are together', attempt);
    return { plan: ALONE, run: () => runOnSharded(session, request, traits, layouts) };
  }

  mayBeFence(error: unknown): boolean {
    const { guard, command } = this.traits;
    if (this.keys.length === 0) return false;
    // A script may have written before its own WRONGTYPE, and must not run again.
    if (guard === 'error' ? isRefusal(error) : isReplyError(error, RELOAD)) return true;
    // A command on keys in several slots fails on plain keys, but may work if one of them is sharded.
    if (command) return /CROSSSLOT|same slot/.test(messageOf(error));
    // INCR and the like take a fence's text for a bad number.
    return guard === 'error' && isReplyError(error, 'ERR value is not');
  }

  succeed(reply: unknown): void {
    this.request.answer(reply as Raw | Error);
  }

  fail(error: unknown): void {
    reportIfUnsupported(this.session, [this.request], error, () => this.request.answer(error as Error));
  }

  /** The attempt for a script that is wrapped even while its keys are plain. Otherwise undefined. */
  private wrappedScript(): Attempt | undefined {
    if (!this.traits.concernsScripts) return undefined;
    const call = ScriptCall.onPlainKeys(this.session, this.request, this.keys.length);
    return call?.attemptOn(new Map(this.keys.map((key) => [key, null])));
  }

  private attemptOnPlain(turn: TurnControl, survival: Survival): Attempt {
    const { session, request, traits, keys } = this;
    const planAsItself = this.planAsItself(turn);
    if (planAsItself) {
      return this.sendingAtOnce(() => sendAsItself(session, request, traits, keys), planAsItself);
    }
    const guard = guardFor(session, request, traits);
    const send = (): Promise<Raw | Error> => sendGuarded(session, request, guard, keys, survival);
    if (guard !== 'look' && guard !== 'watch') return this.sendingAtOnce(send);
    return { plan: ALONE, run: send };
  }

  /** The attempt for WATCH or a script, which work only on shards that are together. Undefined for other commands. */
  private onTogether(places: Places, layouts: readonly Layout[]): Attempt | undefined {
    const { session, request } = this;
    if (request.name === 'WATCH') {
      return { plan: ALONE, run: () => watchShards(session, request, places, layouts) };
    }
    if (!EVALS.has(request.name)) return undefined;
    const call = ScriptCall.of(session, request);
    return call instanceof ScriptCall ? call.attemptOn(places) : { plan: ALONE, run: () => call.send() };
  }

  /** Which shards would answer it as the plain key does. */
  private get survival(): Survival {
    const { session, request, traits } = this;
    if (traits.survives && !leavesScope(request, session.scope)) return 'any shards';
    return traits.watches || isScriptThatSurvives(session, request)
      ? 'shards that are together'
      : 'no shards';
  }

  private get createsSharded(): boolean {
    const { command, type } = this.traits;
    if (command?.effect !== 'grow' || !type) return false;
    const { scope, caller } = this.session;
    if (scope.creation) return true;
    return this.keys.some((key) => rememberedCreation(caller.connection, key, type.name));
  }

  /**
   * The plan for sending the command unchanged: see as-itself.ts. Undefined if it needs a guard instead.
   *
   * A fence does not refuse such a command. So it must not overlap with an earlier call, which the fence may refuse,
   * and which would then be repeated after it. A DEL must not be followed by a write either, since that would create
   * the key again as a plain one.
   */
  private planAsItself(turn: TurnControl): Plan | undefined {
    const { request, traits } = this;
    if (!maySendAsItself(this.session.caller.connection, request, traits)) return undefined;
    // The command is too long for a script. The only guard left is a WATCH of each key, which takes Redis quadratic
    // time.
    if (request.args.length > MAX_SCRIPT_ARGUMENTS) return ALONE;
    if (!turn.isFirst) return undefined;
    if (traits.onFence !== 'deletes') return this.planOnPlain();
    return turn.isLast ? ALONE : undefined;
  }

  private planOnPlain(): Plan {
    const { request, traits, keys, allKeys } = this;
    if (allKeys.length <= 1 || traits.guard !== 'error') return planOnPlain(keys, allKeys.length);
    // SMOVE or ZMPOP may answer without looking at every key, and so miss a fence that refuses another command. Only
    // the same command on the same keys may therefore overlap with this one.
    return { leads: groupOf([request.name, ...allKeys]) };
  }

  private sendingAtOnce(send: () => Promise<Raw | Error>, plan = this.planOnPlain()): Attempt {
    return {
      plan,
      run: (turn) => {
        const reply = send();
        turn.sent();
        return reply;
      },
    };
  }

  private tableCall(): TableCall {
    const { session, request, traits } = this;
    const task = tableCallFor(session, request, traits, this.keys);
    task.expectsKey = this.expectsKey;
    return task;
  }
}
