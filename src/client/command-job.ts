import { deleteIfEmpty } from '../collections/emptiness';
import { reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { freeIfReplaced } from '../collections/life';
import { memoryUsage } from '../collections/memory-usage';
import type { Caller } from '../commands/command';
import { CommandError, WRONG_TYPE } from '../commands/parsing';
import { prepare } from '../commands/table';
import { messageOf } from '../errors';
import { FENCE_MARK } from '../layout/kinds';
import { StoredKey } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import { isRefusal, staleLayout } from '../protocol/move';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { optionAt, type Words } from '../redis/command-options';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { quoted } from '../redis/quoting';
import {
  BLOCKING_SORTED_SET_POPS,
  NEEDS_A_STRING,
  ON_UNSHARDED_TYPES,
  RENAMES,
  REPLACES_BY_STRING,
} from './command-lists';
import { assertNoFence, MAX_SCRIPT_ARGUMENTS, sendIfExpected, sendUnlessFenced } from './guards';
import type { Job, Places } from './job';
import { argumentsOf, type Request, Unsupported, type Wire } from './request';
import type { Scope } from './scope';
import type { Guard, Traits } from './traits';
import type { Watches } from './watches';

/** What the jobs of one connection share. */
export interface Session<Raw> {
  readonly wire: Wire<Raw>;
  readonly caller: Caller;
  readonly scope: Scope;
  readonly watches: Watches;
}

/**
 * After these a command goes again by itself. A full server refuses in a transaction what it would take alone, and
 * ioredis recovers from the others only if it sees them as a command's own reply.
 */
const CHANGED_NOTHING = /^(NOSCRIPT|READONLY|OOM|EXECABORT .*OOM) /;

/** With one of these options SET reads the old value, and so needs it to be a string. */
const SET_READS = new Set(['GET', 'IFEQ', 'IFNE', 'IFDEQ', 'IFDNE']);
const SET_FLAGS = new Set(['NX', 'XX', 'KEEPTTL']);
const SET_EXPIRIES = new Set(['EX', 'PX', 'EXAT', 'PXAT']);

/** Lets a SET replace a fence only with options that are known not to read it. */
function assertSetMayReplace(args: Words, key: Bytes): void {
  for (let at = 2; at < args.length; at++) {
    const option = optionAt(args, at);
    if (SET_READS.has(option)) throw new CommandError(WRONG_TYPE);
    if (SET_EXPIRIES.has(option)) at += 1;
    else if (!SET_FLAGS.has(option)) {
      throw new Unsupported('SET', key, 'cannot run on it with an option that keyshard does not know');
    }
  }
}

/** One command on keys that may be sharded. */
export class CommandJob<Raw> implements Job {
  constructor(
    private readonly session: Session<Raw>,
    private readonly request: Request<Raw>,
    private readonly traits: Traits,
    readonly keys: readonly Bytes[],
  ) {}

  /** It may take a second round trip, and what follows it depends on it whatever the keys, so that must wait. */
  get looksFirst(): boolean {
    const { guard } = this;
    return guard === 'watch' || guard === 'look' || (guard === 'transaction' && this.session.watches.isAny);
  }

  private get guard(): Guard {
    const { guard, isKnown } = this.traits;
    if (!isKnown) {
      const { fitsTransaction } = this.session.scope.unknownCommands.descriptionOf(this.request.name);
      return fitsTransaction ? 'transaction' : guard;
    }
    if (guard === 'script') return this.request.args.length > MAX_SCRIPT_ARGUMENTS ? 'transaction' : guard;
    return this.wouldWaitInVain ? 'transaction' : guard;
  }

  /** A pop that blocks on an absent key would not hear of it being created sharded. In a transaction it does not block. */
  private get wouldWaitInVain(): boolean {
    return this.session.scope.creation !== undefined && BLOCKING_SORTED_SET_POPS.has(this.request.name);
  }

  onPlain(): Promise<unknown> {
    const { request, traits, session, guard } = this;
    const answer = (reply: Raw | Error): void => request.answer(reply);
    const survives = traits.survives && !leavesScope(request.name, request.args, session.scope);
    if (survives) request.markSurviving();
    if (guard === 'error') return request.send().then(answer);
    if (guard === 'watch') return this.watch();
    if (guard === 'reply') return request.send().then((reply) => answer(this.withoutFences(reply)));
    if (guard === 'script') return sendUnlessFenced(session.wire, request, survives).then(answer);
    if (!this.looksFirst) return this.inTransaction().then(answer);
    return assertNoFence(session.caller.connection, this.keys).then(() => request.send().then(answer));
  }

  mayBeFence(error: unknown): boolean {
    // A script may have written before its own WRONGTYPE, and must not run again.
    if (this.traits.guard === 'error' ? isRefusal(error) : isReplyError(error, RELOAD)) return true;
    // A sharded key's commands may span slots.
    if (this.traits.command) return /CROSSSLOT|same slot/.test(messageOf(error));
    return this.traits.guard === 'error' && isReplyError(error, 'ERR value is not');
  }

  async onSharded(places: Places): Promise<void> {
    const { request, session } = this;
    const { name } = request;
    const { caller, wire } = session;
    const layouts = [...places.values()].filter((place) => place !== null);
    if (name === 'MGET') return request.answer(this.withoutFences(await request.send()));
    if (this.traits.command) {
      const args = argumentsOf(request);
      const call = prepare(caller, name, args);
      if (
        leavesScope(name, args, session.scope) &&
        whereaboutsIn(await deleteIfEmpty(new StoredKey(caller.connection, args[0]!)))
      ) {
        throw new Unsupported(
          name,
          args[0]!,
          `would give it the name ${quoted(args[1]!)}, which is not among the keys that may be sharded`,
        );
      }
      return request.answer(wire.encode(await call.run(), call.shape));
    }
    const now = await fanOutOver(layouts, ({ key }) =>
      this.traits.takesEmptyName ? deleteIfEmpty(key) : reloadLayout(key.connection, key.name),
    );
    const sharded = now.filter(whereaboutsIn);
    if (sharded.length === 0) throw staleLayout();
    if (name === 'MEMORY') {
      return request.answer(
        wire.encode(await memoryUsage(sharded[0]!, argumentsOf(request).slice(2)), 'integer'),
      );
    }
    if (ON_UNSHARDED_TYPES.has(name)) {
      request.markSurviving();
      return request.answer(await request.send());
    }
    if (NEEDS_A_STRING.has(name)) throw new CommandError(WRONG_TYPE);
    if (!REPLACES_BY_STRING.has(name)) throw new Unsupported(name, sharded[0]!.key.name);
    if (name === 'SET') assertSetMayReplace(request.args, sharded[0]!.key.name);
    // The fence is the key, so it meets NX, XX and KEEPTTL as the collection would.
    const reply = await request.send();
    await fanOutOver(sharded, ({ key }) => freeIfReplaced(key));
    request.answer(reply);
  }

  fail(error: unknown): void {
    this.request.answer(error as Error);
  }

  /** For GET and MGET. To MGET, a key of another type is absent. */
  private withoutFences(reply: Raw): Raw {
    const { wire, scope } = this.session;
    const { name, args } = this.request;
    if (name === 'GET') {
      if (wire.startsWith(reply, FENCE_MARK)) throw staleLayout();
      return reply;
    }
    const items = wire.itemsOf(reply)!;
    const isFence = (item: Raw | Error, at: number): boolean =>
      wire.startsWith(item as Raw, FENCE_MARK) && scope.includes(toBytes(args[at]!));
    return items.some(isFence)
      ? wire.list(items.map((item, at) => (isFence(item, at) ? wire.encode(null, 'text') : item)))
      : reply;
  }

  private async watch(): Promise<void> {
    const { request } = this;
    const { watches, caller } = this.session;
    const wasWatching = watches.isAny;
    watches.add(this.keys);
    try {
      request.answer((await Promise.all([assertNoFence(caller.connection, this.keys), request.send()]))[1]);
    } catch (error) {
      // Else a renewal of the fence would abort a later transaction.
      if (!wasWatching && isRefusal(error)) await watches.unwatch();
      throw error;
    }
  }

  private async inTransaction(): Promise<Raw | Error> {
    const { request, session, keys } = this;
    const { wire } = session;
    const transaction = [wire.request('MULTI', []), request, wire.request('EXEC', [])];
    const [begun, queued, outcome] = await sendIfExpected(
      session,
      new Map(keys.map((key) => [key, null])),
      transaction,
    );
    // The user may not send MULTI, so it has run by itself.
    if (begun instanceof Error) return queued as Raw | Error;
    const failure = [queued, outcome].find((reply) => reply instanceof Error);
    const [reply] = failure ? [failure] : (wire.itemsOf(outcome as Raw) ?? []);
    // ioredis itself, or the application on the original client, had left a WATCH in force.
    if (reply === undefined) throw staleLayout();
    if (reply instanceof Error && CHANGED_NOTHING.test(reply.message)) {
      // ioredis takes a script for loaded once it has been written, until it hears otherwise.
      const again = (error: Error): Promise<Raw> =>
        isReplyError(error, 'NOSCRIPT') && !isReplyError(reply, 'NOSCRIPT')
          ? request.send()
          : Promise.reject(error);
      return request.send().catch(again);
    }
    if (failure) throw failure;
    if (this.wouldWaitInVain && !(reply instanceof Error) && wire.decode(reply) === null) {
      throw new Unsupported(request.name, keys[0]!, 'cannot wait for its first member');
    }
    return reply;
  }
}

/** For a sharded key, which nobody could then read. */
export function leavesScope(name: Keyword, args: readonly (string | Buffer)[], scope: Scope): boolean {
  return RENAMES.has(name) && args.length === 2 && !scope.includes(toBytes(args[1]!));
}
