import { deleteIfEmpty, makeWay, type Way } from '../collections/emptiness';
import { freeShards } from '../collections/free-shards';
import { reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { memoryUsage } from '../collections/memory-usage';
import {
  EVALS,
  NEEDS_A_STRING,
  ON_UNSHARDED_TYPES,
  RENAMES,
  REPLACES_BY_STRING,
  SCRIPTS,
} from '../commands/command-lists';
import { WRONG_TYPE } from '../commands/parsing';
import { setOptionsIn } from '../commands/set-options';
import { prepare } from '../commands/table';
import { reachOf, type Traits } from '../commands/traits';
import { type Layout, StoredKey } from '../layout/stored-key';
import { staleLayout } from '../protocol/move';
import { isTogether } from '../protocol/together/request';
import { type Bytes, toBytes } from '../redis/bytes';
import { CommandError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { quoted } from '../redis/quoting';
import type { CommandWords, Request } from '../redis/transport';
import { fencesAmong } from './on-plain-keys';
import { needsThemTogether, Unsupported } from './unsupported';
import type { Scope } from './scope';
import { argumentsOf, type Session } from './session';

// What a command of the application's does on a sharded key, where the command table does not say.

/**
 * Whether a command renames a key to a name that is not in scope, where the application could not read a sharded key.
 */
export function leavesScope({ name, args }: CommandWords, scope: Scope): boolean {
  return RENAMES.has(name) && args.length === 2 && !scope.includes(toBytes(args[1]!));
}

/** The error for renaming a sharded key to a name that is not in scope. `outcome` ends the reason in its message. */
export function leavingScope(rename: CommandWords, outcome = ''): Unsupported {
  const [from, to] = argumentsOf(rename) as [Bytes, Bytes];
  const why = `would give it the name ${quoted(to)}, which is not among the keys that may be sharded${outcome}`;
  return new Unsupported(rename.name, from, why, 'Add a pattern for that name to `keys`');
}

/** Resolves to the reply. `layouts` are those of the command's keys that are taken to be sharded. */
export async function runOnSharded<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  traits: Traits,
  layouts: readonly Layout[],
): Promise<Raw> {
  const { name } = request;
  if (name === 'MGET') return getWithoutFences(session, request);
  if (RENAMES.has(name)) return renameOutOfScope(session, request);

  const ways = await fanOutOver(layouts, ({ key }) => wayFor(key, traits));
  const sharded = ways.map(({ layout }) => layout).filter(whereaboutsIn);
  const [first] = sharded;
  if (!first) throw staleLayout();
  if (ways.every(({ countsAsAbsent }) => countsAsAbsent) && readsOnlyValues(request, traits)) {
    return readAsAbsent(session, request, traits, sharded);
  }
  if (name === 'MEMORY') {
    return session.relay.replies.encode(await memoryUsage(first, argumentsOf(request).slice(2)), 'integer');
  }
  if (ON_UNSHARDED_TYPES.has(name)) {
    // The fence gives it the WRONGTYPE that the collection would.
    request.markSurviving('any shards');
    return request.send();
  }
  if (NEEDS_A_STRING.has(name)) throw new CommandError(WRONG_TYPE);
  if (REPLACES_BY_STRING.has(name)) return replaceByString(request, sharded);
  if (!EVALS.has(name) && name !== 'WATCH') throw new Unsupported(name, first.key.name);
  const spread = sharded.find((layout) => !isTogether(layout));
  throw spread
    ? needsThemTogether(name, spread, 'cannot run on it while its shards are spread')
    : staleLayout();
}

async function wayFor(key: StoredKey, traits: Traits): Promise<Way> {
  if (traits.takesEmptyName) return makeWay(key, traits);
  return { layout: await reloadLayout(key.connection, key.name), countsAsAbsent: false };
}

/**
 * Whether a read may be sent with another absent key's name in place of its own. A script may not, since it sees the
 * name. Nor may a read that blocks or watches, since it has to notice later changes of the real key.
 */
function readsOnlyValues(command: CommandWords, traits: Traits): boolean {
  return (
    traits.isKnown && !SCRIPTS.has(command.name) && !traits.watches && reachOf(command, traits) === 'keys'
  );
}

/** Sends a read with a name that has no key in place of each of the `empty` keys. */
function readAsAbsent<Raw>(
  { relay }: Session<Raw>,
  command: CommandWords,
  traits: Traits,
  empty: readonly Layout[],
): Promise<Raw> {
  const absentNames = new Map(empty.map(({ key }) => [key.name, key.names.absent]));
  const args = argumentsOf(command);
  for (const at of traits.keys!(args)) args[at] = absentNames.get(args[at]!) ?? args[at]!;
  return relay.prepare(command.name, args, { key: empty[0]!.key.name, inPlaceOf: command }).send();
}

/** To MGET, a key of another type is absent. */
async function getWithoutFences<Raw>(session: Session<Raw>, request: Request<Raw>): Promise<Raw> {
  const { replies } = session.relay;
  const reply = await request.send();
  const areFences = fencesAmong(session, request, reply);
  const values = replies
    .itemsOf(reply)!
    .map((value, at) => (areFences[at] ? replies.encode(null, 'text') : value));
  return replies.list(values);
}

async function renameOutOfScope<Raw>({ caller, relay }: Session<Raw>, request: Request<Raw>): Promise<Raw> {
  const args = argumentsOf(request);
  const call = prepare(caller, request.name, args);
  if (whereaboutsIn(await deleteIfEmpty(new StoredKey(caller.connection, args[0]!)))) {
    throw leavingScope(request);
  }
  return relay.replies.encode(await call.run(), call.shape);
}

/**
 * Runs SET or the like on sharded keys, and then frees their shards. The fence has the key's name and TTL, so NX, XX
 * and KEEPTTL act on it as they would on the collection.
 */
async function replaceByString<Raw>(request: Request<Raw>, sharded: readonly Layout[]): Promise<Raw> {
  const needs = request.name === 'SET' ? setOptionsIn(request.args) : 'any key';
  if (needs === 'a string') throw new CommandError(WRONG_TYPE);
  if (needs === 'unknown') {
    const why = 'cannot run on it with an option that keyshard does not know';
    throw new Unsupported('SET', sharded[0]!.key.name, why);
  }
  const reply = await request.send();
  await fanOutOver(sharded, ({ key, manifest }) => freeShards(key, manifest));
  return reply;
}
