import type { Operation } from '../collections/algebra';
import type { Effect } from '../collections/placement';
import { KIND_OF } from '../layout/kinds';
import type { CollectionType } from '../protocol/collection-types';
import { RELOAD } from '../protocol/lua';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Reply, Shape } from '../redis/replies';
import { defineScript, type MemoryUse, type Script } from '../redis/script';
import { slotOf } from '../redis/slots';
import { type Call, type Caller, checkSize, collectionAt } from './command';
import { normalized } from './replies';

// Some commands take a time that grows with their keys. On small plain keys Redis runs the command itself, which is
// atomic. On big keys keyshard does the same work in steps, so that the server never stalls.

/** Redis runs a command itself only if it has to visit no more elements than this. */
const NATIVE_ELEMENTS = 2000;
/** Lua's `unpack` takes only so many values. */
const MAX_NATIVE_ARGUMENTS = 1000;

/**
 * Runs a command unless it would visit too many elements.
 * KEYS: 1 and up, the command's keys.
 * ARGV: 1 the operands whose size decides the cost: 'SMALLEST', 'FIRST', 'ALL' or 'NONE'; 2 '1' if the first key is a
 * destination and not an operand; 3 the number of a key that must exist, or 0; 4 and up, the command in full.
 * Reply: the command's reply in a list, or its error, or nil if it would cost too much. A refusal if a key is
 * sharded, or is absent and must exist.
 */
function defineRunIfSmall(use: MemoryUse): Script {
  return defineScript(
    use,
    KIND_OF,
    `local LENGTH = { set = 'SCARD', zset = 'ZCARD', hash = 'HLEN', list = 'LLEN', stream = 'XLEN' }
local costRule = ARGV[1]
local firstOperand = ARGV[2] == '1' and 2 or 1
local mustExist = tonumber(ARGV[3])
local cost = 0
local sizes = {}
for i, key in ipairs(KEYS) do
  local kind = kindOf(key)
  if kind == 'sharded key' or (kind == 'none' and i == mustExist) then
    return redis.error_reply('${RELOAD} the layout has changed')
  end
  local size = LENGTH[kind] and redis.call(LENGTH[kind], key) or 0
  if i < firstOperand then cost = size else sizes[#sizes + 1] = size end
end
if costRule == 'SMALLEST' then
  cost = cost + math.min(unpack(sizes)) * #sizes
elseif costRule == 'FIRST' then
  cost = cost + sizes[1] * #sizes
elseif costRule == 'ALL' then
  for _, size in ipairs(sizes) do cost = cost + size end
end
if cost > ${NATIVE_ELEMENTS} then return false end
local reply = redis.pcall(unpack(ARGV, 4))
if type(reply) == 'table' and reply.err then return reply end
return { reply }`,
  );
}

const RUN_IF_SMALL = {
  read: defineRunIfSmall('reads'),
  grow: defineRunIfSmall('grows'),
  shrink: defineRunIfSmall('frees'),
};
const COST_RULES = { inter: 'SMALLEST', diff: 'FIRST', union: 'ALL' } as const;

/** A call as Redis would run it, with what is needed to judge its cost. */
export interface NativeForm {
  readonly name: Keyword;
  readonly args: Bytes[];
  readonly keys: readonly Bytes[];
  readonly effect: Effect;
  /** The set operation whose cost grows in the same way. Without one, the command takes a bounded time. */
  readonly costsLike?: Operation;
  /** The key that the command may create, by its index in `keys`. One at index 0 is overwritten, and is no operand. */
  readonly destination?: { readonly index: number; readonly type: CollectionType };
}

/** Whether one script can take the command, and reach all its keys. */
function mayRunNatively({ connection }: Caller, { args, keys }: NativeForm, slot: number): boolean {
  if (args.length > MAX_NATIVE_ARGUMENTS) return false;
  return !connection.obeysSlots || keys.every((key) => slotOf(key) === slot);
}

/** Has Redis run the command itself if its keys are small and in one slot. Resolves to its reply in a list if so. */
async function runIfSmall(caller: Caller, form: NativeForm, mustExist: number): Promise<[Reply] | null> {
  const { connection } = caller;
  const { name, args, keys, effect, costsLike, destination } = form;
  const slot = slotOf(keys[0]!);
  if (!mayRunNatively(caller, form, slot)) return null;

  const costRule = costsLike ? COST_RULES[costsLike] : 'NONE';
  const overwritesFirstKey = destination?.index === 0;
  const scriptArgs: Arg[] = [costRule, Number(overwritesFirstKey), mustExist, name, ...args];
  try {
    return await connection.run<[Reply] | null>(RUN_IF_SMALL[effect], slot, [...keys], scriptArgs);
  } catch (error) {
    // A service that shards behind one address refuses keys in different slots. The steps work there too.
    if (connection.learnsOfSlots(error)) return null;
    throw error;
  }
}

/** A call that Redis runs itself while its keys are plain and small, and that otherwise takes `inSteps`. */
export function nativeOr(
  caller: Caller,
  form: NativeForm,
  shape: Shape,
  inSteps: () => Promise<Reply>,
): Call {
  const { keys, destination: place } = form;
  const destination = place && collectionAt(caller, keys[place.index]!, place.type);
  const whilePlain = async (): Promise<Reply> => {
    // Redis would create the destination as a plain key. So if it should be created sharded, it must exist first.
    const mustExist = destination?.creation ? place!.index + 1 : 0;
    const outcome = await runIfSmall(caller, form, mustExist);
    if (!outcome) return inSteps();
    const reply = normalized(shape, outcome[0]);
    if (form.effect === 'read') checkSize(caller, shape, reply);
    return reply;
  };
  return { shape, run: inSteps, whilePlain, destination };
}

/** As `nativeOr`, for a command whose first argument is its only key, and that may visit all of that key. */
export function nativeIfSmall(
  caller: Caller,
  { name, args, effect }: Pick<NativeForm, 'name' | 'args' | 'effect'>,
  shape: Shape,
  inSteps: () => Promise<Reply>,
): Call {
  return nativeOr(caller, { name, args, keys: [args[0]!], effect, costsLike: 'union' }, shape, inSteps);
}
