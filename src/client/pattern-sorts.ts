import { deleteIfEmpty } from '../collections/emptiness';
import { whereaboutsIn } from '../collections/layout-cache';
import { StoredKey } from '../layout/stored-key';
import { type Bytes, toBytes } from '../redis/bytes';
import { sortOptionsIn, type SortPattern, sortPatternsIn } from '../redis/command-options';
import { isReplyError } from '../redis/failures';
import type { Session } from './command-job';
import { FENCE_START, GUARD_MARK } from './guards';
import { argumentsOf, REFUSAL_MARK, type Request, Unsupported, type Wire } from './request';
import type { Scope } from './scope';
import { allKeysOf, traitsOf } from './traits';

// SORT reads other keys through the patterns of BY and GET, and would take a fence for a missing hash without an
// error. Which keys it reads depends on the elements, so it runs in a script that looks at each of them first.

/**
 * KEYS: the command's.
 * ARGV: the SORT, or nothing for a look alone; a SORT that lists the elements; each pattern's start and end; and
 * last, the lengths of the two commands.
 * Reply: the SORT's, or else a mark and the name of a key that is a fence.
 */
const SORT_UNLESS_FENCED = `${GUARD_MARK}${FENCE_START}
local sortEnd = tonumber(ARGV[#ARGV - 1])
local listingEnd = sortEnd + tonumber(ARGV[#ARGV])
for _, key in ipairs(KEYS) do
  if fenceStart(key) ~= '' then return '${REFUSAL_MARK}' .. key end
end
-- An error lists nothing, and the SORT then fails too, in its own words.
local elements = redis.pcall(unpack(ARGV, sortEnd + 1, listingEnd))
for at = listingEnd + 1, #ARGV - 2, 2 do
  for _, element in ipairs(elements) do
    local key = ARGV[at] .. element .. ARGV[at + 1]
    -- This fails for a key on another node of a cluster, which SORT does not read either.
    local isString = redis.pcall('TYPE', key).ok == 'string'
    if isString and fenceStart(key) ~= '' then return '${REFUSAL_MARK}' .. key end
  end
end
if sortEnd == 0 then return 0 end
return redis.pcall(unpack(ARGV, 1, sortEnd))` as Bytes;

const CANNOT_READ = 'cannot read or write it';
const NO_SORTING = ['BY', 'nosort'] as Bytes[];

type Call = Pick<Request<unknown>, 'name' | 'args'>;

function patternsInScope({ args }: Call, scope: Scope): SortPattern[] {
  return sortPatternsIn(args.map(toBytes)).filter((pattern) => scope.mayBeReachedBy(pattern));
}

/** Whether it is a SORT with a pattern that may lead to a key in scope. */
export function isPatternSort(call: Call, scope: Scope): boolean {
  return traitsOf(call.name).isSort && patternsInScope(call, scope).length > 0;
}

/** The arguments of a SORT that lists the elements for which `patterns` are read: for GET, only those within the LIMIT. */
function listingOf(args: Bytes[], patterns: SortPattern[]): Bytes[] {
  if (patterns.some(({ option }) => option === 'BY')) return [args[0]!, ...NO_SORTING];
  const dropped = sortOptionsIn(args).flatMap(({ name, at }) => (name === 'BY' ? [] : [at, at + 1]));
  return args.filter((_, at) => !dropped.includes(at));
}

function scriptFor<Raw>(
  { wire, scope }: Session<Raw>,
  sort: Request<Raw>,
  task: 'sort' | 'look',
): Request<Raw> {
  const args = argumentsOf(sort);
  const keys = allKeysOf(sort);
  const patterns = patternsInScope(sort, scope);
  const command = task === 'sort' ? [sort.name, ...args] : [];
  const listing = [sort.name, ...listingOf(args, patterns)];
  const ends = patterns.flatMap(({ start, end }) => [start, end]);
  return wire.request(
    'EVAL',
    [
      SORT_UNLESS_FENCED,
      keys.length,
      ...keys,
      ...command,
      ...listing,
      ...ends,
      command.length,
      listing.length,
    ],
    // A rehearsal skips what is spelt as keyshard's own, and it has to see the sort.
    task === 'sort' ? 'EVAL' : undefined,
  );
}

function fencedKeyIn<Raw>(wire: Wire<Raw>, reply: Raw | Error): Bytes | undefined {
  if (reply instanceof Error || !wire.startsWith(reply, REFUSAL_MARK)) return undefined;
  return (wire.decode(reply) as Bytes).slice(REFUSAL_MARK.length) as Bytes;
}

function refusalOf<Raw>({ caller }: Session<Raw>, sort: Request<Raw>, key: Bytes, why: string): Unsupported {
  const refusal = new Unsupported(sort.name, key, why);
  refusal.tellServer(caller.connection);
  return refusal;
}

/** Resolves to the script's reply once it meets no fence. A sharded key that is empty is deleted to make way. */
async function runScript<Raw>(
  session: Session<Raw>,
  sort: Request<Raw>,
  task: 'sort' | 'look',
): Promise<Raw> {
  for (;;) {
    const reply = await scriptFor(session, sort, task).send();
    const key = fencedKeyIn(session.wire, reply);
    if (key === undefined) return reply;
    const layout = await deleteIfEmpty(new StoredKey(session.caller.connection, key));
    if (!whereaboutsIn(layout)) continue;
    throw refusalOf(
      session,
      sort,
      key,
      task === 'sort' ? CANNOT_READ : `${CANNOT_READ}, so nothing was applied`,
    );
  }
}

/** Resolves to Redis's reply, or rejects with `Unsupported` if the sort would meet a sharded key. */
export function runPatternSort<Raw>(session: Session<Raw>, sort: Request<Raw>): Promise<Raw> {
  return runScript(session, sort, 'sort');
}

/** For a transaction that has not been sent: rejects if one of its sorts would meet a sharded key as things stand. */
export async function assertSortsMayRun<Raw>(session: Session<Raw>, requests: Request<Raw>[]): Promise<void> {
  for (const sort of requests.filter((request) => isPatternSort(request, session.scope))) {
    await runScript(session, sort, 'look').catch((error: unknown) => {
      // The transaction itself gets any other error of the server's, in the usual form.
      if (error instanceof Unsupported || !isReplyError(error)) throw error;
    });
  }
}

/**
 * A transaction with each sort in its script, since the commands before a sort may give it new elements. It takes
 * and gives the requests from MULTI to EXEC. The new ones pass their answers on to the application's.
 */
export function withSortsInScripts<Raw>(session: Session<Raw>, requests: Request<Raw>[]): Request<Raw>[] {
  const { wire, scope } = session;
  const body = requests.slice(1, -1);
  const exec = requests.at(-1)!;
  const inScript = (request: Request<Raw>): Request<Raw> => {
    if (!isPatternSort(request, scope)) return request;
    const script = scriptFor(session, request, 'sort');
    script.answer = (reply) => request.answer(reply);
    return script;
  };
  const resultOf = (reply: Raw | Error, at: number): Raw | Error => {
    const request = body[at]!;
    const key = isPatternSort(request, scope) ? fencedKeyIn(wire, reply) : undefined;
    return key === undefined ? reply : refusalOf(session, request, key, CANNOT_READ);
  };
  const ownExec = wire.request('EXEC', []);
  ownExec.answer = (outcome) => {
    const replies = outcome instanceof Error ? null : wire.itemsOf(outcome);
    exec.answer(replies ? wire.list(replies.map(resultOf)) : outcome);
  };
  return [requests[0]!, ...body.map(inScript), ownExec];
}
