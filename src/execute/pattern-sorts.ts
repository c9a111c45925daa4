import { deleteIfEmpty } from '../collections/emptiness';
import { whereaboutsIn } from '../collections/layout-cache';
import { withMemory } from '../commands/command';
import { prepare } from '../commands/table';
import { allKeysOf, traitsOf } from '../commands/traits';
import { StoredKey } from '../layout/stored-key';
import { FENCE_START } from '../protocol/together/core';
import { type Bytes, toBytes } from '../redis/bytes';
import { sortOptionsIn, type SortPattern, sortPatternsIn } from '../redis/command-options';
import { isReplyError } from '../redis/failures';
import { survivingSpelling } from '../redis/spelling';
import type { CommandWords, Outgoing, Request } from '../redis/transport';
import { GUARD_MARK } from './guards';
import { reportIfUnsupported } from './note-taking';
import { asRedisWould, UNSUPPORTED_MARK, unsupportedInLua, Unsupported } from './unsupported';
import type { Scope } from './scope';
import { argumentsOf, type Session } from './session';

// SORT reads other keys through the patterns of BY and GET, and would take a fence for a missing hash without an
// error. Which keys it reads depends on the elements, so it runs in a script that looks at each of them first.

/**
 * Runs a SORT unless it would meet a fence. It ignores two errors. If listing the elements fails, the SORT fails too,
 * in its own words. And TYPE fails for a key on another node of a cluster, which SORT does not read either.
 * KEYS: 1 and up, the command's.
 * ARGV: 1 to s, the SORT in full, with s = 0 to look without sorting; the next n, a SORT that lists the elements;
 * then the start and the end of each pattern; and the last two, s and n.
 * Reply: UNSUPPORTED_MARK and the key's name if it meets a fence. Otherwise the SORT's reply, or 0 if s = 0.
 */
const SORT_UNLESS_FENCED = `${GUARD_MARK}
${FENCE_START.lua}
local sortEnd = tonumber(ARGV[#ARGV - 1])
local listingEnd = sortEnd + tonumber(ARGV[#ARGV])
for _, key in ipairs(sortEnd > 0 and KEYS or {}) do
  if fenceStart(key) ~= '' then return '${UNSUPPORTED_MARK}' .. key end
end
local elements = redis.pcall(unpack(ARGV, sortEnd + 1, listingEnd))
for at = listingEnd + 1, #ARGV - 2, 2 do
  for _, element in ipairs(elements) do
    local key = ARGV[at] .. element .. ARGV[at + 1]
    local isString = redis.pcall('TYPE', key).ok == 'string'
    if isString and fenceStart(key) ~= '' then return '${UNSUPPORTED_MARK}' .. key end
  end
end
if sortEnd == 0 then return 0 end
return redis.pcall(unpack(ARGV, 1, sortEnd))` as Bytes;

const CANNOT_READ = 'cannot read it through a pattern in a transaction';
const REMEDY = 'Sort outside the transaction';
const NO_SORTING = ['BY', 'nosort'] as Bytes[];

function patternsInScope({ args }: CommandWords, scope: Scope): SortPattern[] {
  return sortPatternsIn(args.map(toBytes)).filter((pattern) => scope.mayBeReachedBy(pattern));
}

/** Whether it is a SORT with a pattern that may lead to a key in scope. */
export function isPatternSort(call: CommandWords, scope: Scope): boolean {
  return traitsOf(call.name).isSort && patternsInScope(call, scope).length > 0;
}

/** The arguments of a SORT that lists the elements for which `patterns` are read: for GET, only those within the LIMIT. */
function listingOf(args: Bytes[], patterns: SortPattern[]): Bytes[] {
  if (patterns.some(({ option }) => option === 'BY')) return [args[0]!, ...NO_SORTING];
  const dropped = sortOptionsIn(args).flatMap(({ name, at }) => (name === 'BY' ? [] : [at, at + 1]));
  return args.filter((_, at) => !dropped.includes(at));
}

type SortTask = 'sort' | 'sort in a transaction' | 'look';

function useOf({ name }: CommandWords): { onlyReads: boolean } {
  return { onlyReads: !traitsOf(name).writes };
}

/** The script that runs a sort, or that only looks whether it could run. */
export function sortScript<Raw>(
  { relay, scope, caller }: Session<Raw>,
  sort: CommandWords,
  task: SortTask,
  name = caller.connection.evalFor(useOf(sort)),
): Outgoing<Raw> {
  const args = argumentsOf(sort);
  const keys = allKeysOf(sort);
  const patterns = patternsInScope(sort, scope);
  const command = task === 'look' ? [] : [sort.name, ...args];
  const listing = [sort.name, ...listingOf(args, patterns)];
  const ends = patterns.flatMap(({ start, end }) => [start, end]);
  const scriptArgs = [...command, ...listing, ...ends, command.length, listing.length];
  // The spelling tells a rehearsal whether the sort will work after a split. Inside a transaction it will not.
  const spelling =
    task === 'look' ? undefined : survivingSpelling(name, task === 'sort' ? 'any shards' : 'no shards');
  return relay.prepare(name, [SORT_UNLESS_FENCED, keys.length, ...keys, ...scriptArgs], {
    key: keys[0],
    spelling,
    inPlaceOf: sort,
  });
}

function sendSortScript<Raw>(session: Session<Raw>, sort: CommandWords, task: SortTask): Promise<Raw> {
  return session.caller.connection.sendScript(useOf(sort), (name) =>
    sortScript(session, sort, task, name).send(),
  );
}

function fencedKeyIn<Raw>({ relay: { replies } }: Session<Raw>, reply: Raw | Error): Bytes | undefined {
  if (reply instanceof Error || !replies.startsWith(reply, UNSUPPORTED_MARK)) return undefined;
  return (replies.decode(reply) as Bytes).slice(UNSUPPORTED_MARK.length) as Bytes;
}

/** Resolves to Redis's reply. A sort that would meet a sharded key is left to the command table. */
export async function runPatternSort<Raw>(session: Session<Raw>, sort: Request<Raw>): Promise<Raw> {
  const reply = await sendSortScript(session, sort, 'sort');
  if (fencedKeyIn(session, reply) === undefined) return reply;
  const { caller, relay } = session;
  const call = prepare(withMemory(caller, sort.memory), sort.name, argumentsOf(sort));
  const result = await call.run().catch((error: unknown) => {
    throw asRedisWould(error);
  });
  return relay.replies.encode(result, call.shape);
}

/** Rejects if a pattern leads to a sharded key. One that is empty is deleted to make way. */
async function assertNoPatternMeetsFence<Raw>(session: Session<Raw>, sort: CommandWords): Promise<void> {
  for (;;) {
    const key = fencedKeyIn(session, await sendSortScript(session, sort, 'look'));
    if (key === undefined) return;
    const layout = await deleteIfEmpty(new StoredKey(session.caller.connection, key));
    if (whereaboutsIn(layout)) {
      throw new Unsupported(sort.name, key, `${CANNOT_READ}, so nothing was applied`, REMEDY);
    }
  }
}

/** For a sort of a transaction that has not been sent: rejects if it would meet a sharded key as things stand. */
export async function assertSortMayRun<Raw>(session: Session<Raw>, sort: CommandWords): Promise<void> {
  await assertNoPatternMeetsFence(session, sort).catch((error: unknown) => {
    // The transaction itself gets any other error of the server's, in the usual form.
    if (error instanceof Unsupported || !isReplyError(error)) throw error;
  });
}

/**
 * A sort's result in a transaction, from that of its script. The script may meet a fence even after
 * `assertSortMayRun`, since earlier commands of the transaction may have added elements.
 */
export function sortResult<Raw>(session: Session<Raw>, sort: CommandWords, result: Raw | Error): Raw | Error {
  const key = fencedKeyIn(session, result) ?? unsupportedInLua(result)?.key;
  if (key === undefined) return result;
  const unsupported = new Unsupported(sort.name, key, CANNOT_READ, REMEDY);
  reportIfUnsupported(session, [sort], unsupported);
  return unsupported;
}
