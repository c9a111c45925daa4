import { withArrivals } from '../../collections/arrivals';
import { makeWay } from '../../collections/emptiness';
import { followChanges } from '../../collections/life-changes';
import { placementOf } from '../../collections/placement-of';
import { cursorStamps } from '../../collections/scan';
import { EVALS, READ_ONLY_EVALS } from '../../commands/command-lists';
import { staleLayout } from '../../protocol/move';
import { changesIn, describeKeys, type Mode, type ScriptKey } from '../../protocol/together/request';
import type { Bytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { type Connection, outlastingSlotMigration } from '../../redis/connection';
import { CommandError, isReplyError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { serverAt } from '../../redis/server-identity';
import { survivingSpelling } from '../../redis/spelling';
import type { CommandWords, Outgoing, Request } from '../../redis/transport';
import { AGAIN, type Attempt, groupOf, type Places } from '../job-task';
import { reportIfUnsupported } from '../note-taking';
import { unsupportedInLua, Unsupported } from '../unsupported';
import { ALONE, type Plan } from '../scheduler/task';
import { noteTransactionOn } from '../script-choice';
import { argumentsOf, type Session } from '../session';
import { type Lists, type Needs, needsOf, NO_NEEDS, type Obstacle } from './needs';
import { peekScript, scriptOf, type UserScript } from './user-script';

/**
 * A script on plain keys is usually guarded by a WATCH for each key, which takes Redis quadratic time: about 4 ms for
 * this many keys.
 */
const MOST_KEYS_GUARDED = 1000;

const NO_SUCH_SHA = '0'.repeat(40) as Bytes;

/** The KEYS and ARGV of an EVAL or the like. Undefined if Redis would refuse its count of keys. */
function listsIn(command: CommandWords): Lists | undefined {
  const [, count = '', ...words] = argumentsOf(command);
  const isSound = /^(0|[1-9]\d*)$/.test(count) && Number(count) <= words.length;
  return isSound ? { KEYS: words.slice(0, Number(count)), ARGV: words.slice(Number(count)) } : undefined;
}

/** Whether a command is a script that would still run if its keys in scope had shards that are together. */
export function isScriptThatSurvives({ relay, scope }: Session<unknown>, command: CommandWords): boolean {
  if (!EVALS.has(command.name)) return false;
  const lists = listsIn(command);
  const isInScope = (key: Bytes): boolean => scope.includes(key);
  // A script whose text is not known counts as surviving: once the key is sharded, a NOSCRIPT makes the application
  // send the text.
  const reading = scriptOf(relay, command)?.reading;
  return !lists || !('why' in needsOf(reading, lists, { isSharded: isInScope, isInScope }));
}

/**
 * Whether a command is a script that calls SCAN, KEYS or RANDOMKEY. Such a script is wrapped even if none of its keys
 * is sharded, so that it sees no shards. On a cluster, a script with no key is not wrapped, and goes to whichever
 * node the client picks.
 */
export function isListingScript({ relay }: Session<unknown>, command: CommandWords): boolean {
  const lists = peekScript(relay, command)?.listsKeys ? listsIn(command) : undefined;
  return lists !== undefined && (lists.KEYS.length > 0 || !relay.isCluster);
}

/** Gives the sharded ones among `keys` the stamps of their cursors. */
export function withStamps(connection: Connection, keys: readonly ScriptKey[]): Promise<ScriptKey[]> {
  return fanOutOver(keys, async (key) => {
    const stamps = key.layout
      ? cursorStamps(placementOf(key.layout), await serverAt(connection, key.name))
      : undefined;
    return { ...key, stamps };
  });
}

/**
 * Rejects with `error`, which says that a script cannot run on its sharded keys. But first it deletes those that are
 * empty, which may clear the way. If any key has changed by then, it rejects with a refusal instead, so that the call
 * starts again.
 */
export async function refuseUnlessGone(places: Places, error: unknown): Promise<never> {
  const layouts = [...places.values()].filter((layout) => layout !== null);
  const now = await fanOutOver(layouts, ({ key }) => makeWay(key, { writes: false }));
  throw now.every(({ layout }, at) => layout.stored === layouts[at]!.stored) ? error : staleLayout();
}

/** One call of a user's script that has to be wrapped. Those of its keys that are sharded have shards that are together. */
export class ScriptCall<Raw> {
  private constructor(
    private readonly session: Session<Raw>,
    private readonly command: CommandWords,
    private readonly script: UserScript,
    readonly lists: Lists,
  ) {}

  /**
   * The call to wrap. If there can be none, it gives a command to send instead, which fails without running anything:
   * the request itself if it is malformed, or one that gets NOSCRIPT if the script's text is not known.
   */
  static of<Raw>(session: Session<Raw>, request: Request<Raw>): ScriptCall<Raw> | Outgoing<Raw> {
    const lists = listsIn(request);
    if (!lists) return request;
    const script = scriptOf(session.relay, request);
    if (script) return new ScriptCall(session, request, script, lists);
    const key = lists.KEYS[0]!;
    return session.relay.prepare(request.name, [NO_SUCH_SHA, 1, key], { key });
  }

  /** Undefined unless `isListingScript`. */
  static ifListing<Raw>(session: Session<Raw>, request: Request<Raw>): ScriptCall<Raw> | undefined {
    const call = isListingScript(session, request) ? ScriptCall.of(session, request) : undefined;
    return call instanceof ScriptCall ? call : undefined;
  }

  /**
   * The wrapped call for a script whose keys are all plain, or undefined if the script can go as it is. `keyCount` is how
   * many of its keys are in scope. Two kinds are wrapped:
   * - a script that lists keys, so that it sees no shards;
   * - a script with too many keys for a guard. The wrapper checks for fences itself, in linear time.
   */
  static onPlainKeys<Raw>(
    session: Session<Raw>,
    request: Request<Raw>,
    keyCount: number,
  ): ScriptCall<Raw> | undefined {
    const hasManyKeys = keyCount > MOST_KEYS_GUARDED && EVALS.has(request.name);
    const call = hasManyKeys ? ScriptCall.of(session, request) : ScriptCall.ifListing(session, request);
    return call instanceof ScriptCall && call.script.isTransparent ? call : undefined;
  }

  /**
   * What has to be made ready for the script. It throws if the script cannot run, and `outcome` ends the reason in
   * that error.
   */
  needs(isSharded: (key: Bytes) => boolean, outcome = ''): Needs {
    if (!this.lists.KEYS.some(isSharded)) return NO_NEEDS;
    const { scope } = this.session;
    const needs = needsOf(this.script.reading, this.lists, {
      isSharded,
      isInScope: (key) => scope.includes(key),
    });
    if (!('why' in needs)) return needs;
    const { why, remedy = 'Change the script' }: Obstacle = needs;
    throw new Unsupported(
      this.command.name,
      this.lists.KEYS.find(isSharded)!,
      why + outcome,
      remedy,
      'a script',
    );
  }

  /**
   * The command that runs the wrapped script: by its text if `isWhole`, and otherwise by its SHA1. `keys` has an
   * entry for each of the script's KEYS.
   */
  outgoing(mode: Mode, keys: readonly ScriptKey[], { isWhole }: { isWhole: boolean }): Outgoing<Raw> {
    const { session, script } = this;
    const described = describeKeys(session.caller.connection, { mode, use: 'reads' }, keys);
    const name =
      `${isWhole ? 'EVAL' : 'EVALSHA'}${READ_ONLY_EVALS.has(this.command.name) ? '_RO' : ''}` as Keyword;
    const textOrSha = isWhole ? script.wrappedText : script.wrappedSha;
    const args = [textOrSha, described.keys.length, ...described.keys, ...described.args, ...this.lists.ARGV];
    const spelling = survivingSpelling(name, 'shards that are together');
    return session.relay.prepare(name, args, { key: keys[0]?.name, spelling, inPlaceOf: this.command });
  }

  /** The script's own reply or error, from those of the wrapped one. */
  resultOf(reply: Raw | Error, keys: readonly ScriptKey[]): Raw | Error | Promise<Raw | Error> {
    const { relay, caller } = this.session;
    const result = this.ownReplyIn(reply);
    if (reply instanceof Error) return result;
    const changes = changesIn(relay.replies.decode(relay.replies.itemsOf(reply)![0] as Raw));
    return changes.length === 0 ? result : followChanges(caller.connection, keys, changes).then(() => result);
  }

  /** The command that runs the wrapped script inside a transaction, when none of its keys is sharded. */
  outgoingOnPlain(): Outgoing<Raw> {
    const keys = this.lists.KEYS.map((name) => ({ name, layout: null, isUnchecked: true }));
    return this.outgoing('GUARDED', keys, { isWhole: true });
  }

  /** As `resultOf`, where no key's life can have changed. */
  ownReplyIn(reply: Raw | Error): Raw | Error {
    if (reply instanceof Error) return this.ownError(reply);
    const { replies } = this.session.relay;
    const items = replies.itemsOf(reply)!;
    return items.length > 1 ? (items[1] as Raw | Error) : replies.encode(null, 'text');
  }

  /**
   * The attempt that runs the script outside a transaction. It usually goes by its SHA1, so Redis may answer
   * NOSCRIPT. Only calls of the same script are sure to get that answer too, so only they may follow it before its
   * reply.
   */
  attemptOn(places: Places): Attempt {
    const { script, lists } = this;
    const { connection } = this.session.caller;
    const keys = lists.KEYS.map((name): ScriptKey => ({
      name,
      layout: places.get(name) ?? null,
      isUnchecked: !places.has(name),
    }));
    const isSharded = (key: Bytes): boolean => Boolean(places.get(key));
    let needs = NO_NEEDS;
    try {
      needs = this.needs(isSharded);
    } catch (error) {
      return { plan: ALONE, run: () => refuseUnlessGone(places, error) };
    }
    if (needs.scans || needs.renames.length > 0) {
      const run = async (): Promise<unknown> => this.send(await this.madeReady(keys, needs), true);
      return { plan: ALONE, run };
    }
    const plan: Plan = {
      follows: keys.length === 1 ? keys[0]!.layout?.stored : undefined,
      leads: groupOf([
        script.sha,
        ...Array.from(places, ([name, layout]) => name + (layout?.manifest.stamp ?? '')),
      ]),
    };
    const run = (): Promise<unknown> => {
      const isWhole = !script.sentOn.has(connection);
      script.sentOn.add(connection);
      return this.send(keys, isWhole);
    };
    return { plan, run };
  }

  private ownError(error: Error): Error {
    const { session, command, script } = this;
    const refused = unsupportedInLua(error);
    if (!refused) return new CommandError(error.message.replace(script.wrappedSha, script.sha));
    const why = `cannot use ${refused.what} on it. It has stopped at that call, and its earlier writes stay`;
    const unsupported = new Unsupported(command.name, refused.key, why, 'Change the script', 'a script');
    reportIfUnsupported(session, [command], unsupported);
    return unsupported;
  }

  private async madeReady(keys: ScriptKey[], { renames, scans }: Needs): Promise<ScriptKey[]> {
    const { connection } = this.session.caller;
    const distinct = [...new Map(keys.map((key) => [key.name, key])).values()];
    const stamped = scans ? await withStamps(connection, distinct) : distinct;
    const ready = await withArrivals(connection, stamped, renames);
    return keys.map(({ name }) => ready.find((key) => key.name === name)!);
  }

  /** It sends before it returns. */
  private send(keys: readonly ScriptKey[], isWhole: boolean): Promise<Raw | Error | typeof AGAIN> {
    const { connection } = this.session.caller;
    for (const { layout } of keys) if (layout) noteTransactionOn(layout);
    const send = (): Promise<Raw> => this.outgoing('SCRIPT', keys, { isWhole }).send();
    const onError = (error: unknown): Raw | Error | Promise<Raw | Error> | typeof AGAIN => {
      // The script's own error could look like any of those below. It is told apart by the script's SHA1, which Redis
      // adds to it.
      if (isReplyError(error) && error.message.includes(this.script.wrappedSha)) {
        return this.resultOf(error, keys);
      }
      if (!connection.obeysSlots && connection.learnsOfSlots(error)) throw staleLayout();
      if (!isReplyError(error, 'NOSCRIPT')) throw error;
      this.script.sentOn.delete(connection);
      return AGAIN;
    };
    const sending = connection.isCluster ? outlastingSlotMigration(send) : send();
    return sending.then((reply) => this.resultOf(reply, keys), onError);
  }
}
