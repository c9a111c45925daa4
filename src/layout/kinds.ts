import { KeyshardError } from '../errors';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { quoted } from '../redis/quoting';
import { defineScript, TYPE_OF } from '../redis/script';
import { slotOf } from '../redis/slots';

// Each of keyshard's structures leaves a string or a list at the user's key. These marks tell such a value from the
// user's own strings and lists.

/** The value of a shard's fence. The fence at the user's key adds a space and a copy of the manifest. */
export const FENCE = 'keyshard:fence';
export const OBJECT_MARKER = 'keyshard:object ';
export const CHUNKS_POINTER = 'keyshard:chunks ';
export const COUNTER_MARKER = 'keyshard:counter ';

const RECORD_START = '{"format":';

/** How the fence at a user's key begins. */
export const FENCE_MARK = `${FENCE} ${RECORD_START}`;

/** How many bytes of a key's fence tell it from any other. They cover the manifest's stamp, or in format 1 its revision. */
export const FENCE_START_BYTES = 64;

/** The first bytes of the fence of a key that has this stored manifest. */
export function fenceStartFor(stored: Bytes): Bytes {
  return `${FENCE} ${stored}`.slice(0, FENCE_START_BYTES) as Bytes;
}

/** Whether a user's value, stored as a string or as the head of a list, would pass for one of keyshard's marks. */
export function imitatesMark(value: Bytes, type: 'string' | 'list'): boolean {
  const marks = type === 'string' ? [`${FENCE} `] : [OBJECT_MARKER, CHUNKS_POINTER, COUNTER_MARKER];
  return marks.some((mark) => value.startsWith(mark + RECORD_START));
}

/** Lua that defines kindOfList(key, length), which is kindOf for a key that is known to be a list or absent. */
export const KIND_OF_LIST = `
local function isMarked(text, mark) return string.sub(text, 1, #mark + ${RECORD_START.length}) == mark .. '${RECORD_START}' end
local function kindOfList(key, length)
  local head = length > 0 and length <= 2 and redis.call('LINDEX', key, 0)
  if head and isMarked(head, '${OBJECT_MARKER}') then return 'split object', head end
  if head and isMarked(head, '${CHUNKS_POINTER}') then return 'chunked string', head end
  if head and isMarked(head, '${COUNTER_MARKER}') then return 'counter' end
  return 'list'
end`;

/**
 * Lua that defines typeOf(key) and kindOf(key). kindOf returns 'sharded key', 'split object', 'chunked string' or
 * 'counter' for one of keyshard's structures, and otherwise what TYPE says. For a split object or a chunked string
 * it returns a second value: the marker or the pointer.
 */
export const KIND_OF = `${TYPE_OF}${KIND_OF_LIST}
local function kindOf(key)
  local kind = typeOf(key)
  if kind == 'list' then return kindOfList(key, redis.call('LLEN', key)) end
  if kind == 'string' and isMarked(redis.call('GETRANGE', key, 0, 31), '${FENCE} ') then return 'sharded key' end
  return kind
end`;

/** KEYS: 1 the user's key.  ARGV: none.  Reply: its kind, as kindOf names it. */
const readKind = defineScript('reads', KIND_OF, 'return (kindOf(KEYS[1]))');

/** Which of keyshard's structures is at `key`, or else its Redis type. */
export function kindOf(connection: Connection, key: Bytes): Promise<string> {
  return connection.run(readKind, slotOf(key), [key]);
}

export function wrongType(
  key: Bytes,
  actual: string,
  expected: string,
  options?: ErrorOptions,
): KeyshardError {
  return new KeyshardError(
    'WRONG_TYPE',
    `WRONGTYPE ${quoted(key)} holds a ${actual}, not a ${expected}. Check the key name.`,
    options,
  );
}
