import { isLike, widened } from '../layout/likeness';
import { destination } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import { KeyNames } from '../layout/names';
import type { Layout, StoredKey } from '../layout/stored-key';
import { formatCount } from '../quantities';
import { type Bytes, toBytes, toName, toText } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { printable } from '../redis/quoting';
import { defineScript, relayScript } from '../redis/script';
import { slotOf } from '../redis/slots';
import { indexOf, possibleStartsOf } from './collector/key-index';

// Clients leave *notes* in Redis of the calls that a sharded key would not take, so that no split breaks a rare call. A
// call that a sharded key has rejected is recorded in the same form, beside that key. docs/format.md describes both.

export const NOTES_SUFFIX = 'notes';
/** Long enough for a job that runs once a month. */
const NOTE_MS = 35 * DAY_MS;
const REFUSAL_MS = 7 * DAY_MS;
/** The most notes in one hash, so that it never becomes a big key itself. */
const MOST_NOTES = 1000;

/** The type in a note about a key that did not exist. */
export const ANY_TYPE = 'any';

/** What a call needs of a key: that its shards are together, or that it has none. */
export type Need = 'together' | 'plain';

/** A call that some sharded keys do not take. None of the user's values is recorded. */
export interface NotedCall {
  command: string;
  needs: Need;
  /** A script's name from `defineCommand`, or else its SHA1; or a function's name. */
  script?: string;
  /** For a rename: a new name that the call gave to such a key, and that the client's `keys` option does not cover. */
  renamedTo?: string;
  /** As set by CLIENT SETNAME, or ''. */
  client: string;
  /** Epoch milliseconds. A client that goes on making the call renews this every so often. */
  at: number;
}

export interface Note extends NotedCall {
  /** The keys that it is about, such as cart:*. */
  like: string | Buffer;
}

/** One field of a hash of notes. `about` is a type and a likeness; for a rejected call, the id of the key's generation. */
interface StoredNote {
  readonly hash: Bytes;
  readonly field: Bytes;
  readonly about: Bytes[];
  readonly call: NotedCall;
}

/**
 * Writes a note, unless the hash is full of notes that still count. The script declares no flags, so that a replica
 * gives no error, which would reach the application's `reconnectOnError`. It starts with a PEXPIRE, since a full server
 * lets a script go on once it has made a write.
 * KEYS: 1 the hash.
 * ARGV: 1 the field, 2 its value, which starts with the time, 3 for how long a note counts, 4 the time now.
 * Reply: nil.
 */
const write = relayScript(
  `if type(redis.pcall('PEXPIRE', KEYS[1], ARGV[3])) == 'table' then return end
local function isFull() return redis.call('HLEN', KEYS[1]) >= ${MOST_NOTES} end
if isFull() and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then
  local drawn = redis.call('HRANDFIELD', KEYS[1], 50, 'WITHVALUES')
  for at = 1, #drawn, 2 do
    local time = tonumber(string.match(drawn[at + 1], '%d+') or 0)
    if time < ARGV[4] - ARGV[3] then redis.call('HDEL', KEYS[1], drawn[at]) end
  end
  if isFull() then return end
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])`,
);

/** KEYS: 1 the hash.  ARGV: none.  Reply: its fields and values in one list, whatever the client's protocol. */
const readAll = defineScript('reads', `return redis.call('HGETALL', KEYS[1])`);

function notesNamedAfter(start: Bytes): Bytes {
  return new KeyNames(start).companion(NOTES_SUFFIX);
}

async function storeNote(
  connection: Connection,
  { hash, about, call }: Omit<StoredNote, 'field'>,
  lastsMs: number,
): Promise<void> {
  const { command, needs, script = null, renamedTo = null, client, at } = call;
  // JSON.stringify leaves characters from 128 to 255 as they are, so the JSON of Bytes is Bytes too.
  const field = JSON.stringify([toBytes(command), needs, ...about]) as Bytes;
  const value = toBytes(JSON.stringify([at, client, script, renamedTo]));
  await connection.run(write, slotOf(hash), [hash], [field, value, lastsMs, at]);
}

/** Gives the note as a list of one, or an empty list if a later release or someone else has written it in another form. */
function decodeNote(hash: Bytes, field: Bytes, value: Bytes): StoredNote[] {
  try {
    const [command, needs, ...about] = JSON.parse(field) as [Bytes, Need, ...Bytes[]];
    const [at, client, script, renamedTo] = JSON.parse(toText(value)) as [
      number,
      string,
      ...(string | null)[],
    ];
    const texts = [command, client, script ?? '', renamedTo ?? '', ...about];
    const isTime = Number.isSafeInteger(at) && !Number.isNaN(new Date(at).getTime());
    if (!isTime || texts.some((text) => typeof text !== 'string')) return [];
    const call = {
      command: toText(command),
      needs,
      ...(script && { script }),
      ...(renamedTo && { renamedTo }),
      client,
      at,
    };
    return [{ hash, field, about, call }];
  } catch {
    return [];
  }
}

/** What some hashes of notes hold. */
interface Found {
  /** The notes that still count, newest first. */
  readonly stored: StoredNote[];
  /** Why there may be calls that the notes do not show. */
  readonly doubts: string[];
}

async function notesIn(connection: Connection, hashes: Bytes[], lastsMs: number): Promise<Found> {
  const doubts = new Set<string>();
  const read = async (hash: Bytes): Promise<StoredNote[]> => {
    try {
      if (Number(await connection.call('EXISTS', hash)) === 0) return [];
      const words = await connection.run<Bytes[]>(readAll, slotOf(hash), [hash]);
      if (words.length >= 2 * MOST_NOTES) {
        doubts.add(
          `Clients have left ${formatCount(MOST_NOTES)} notes, and can leave no more, so a rare call may be missed. Rehearse for longer.`,
        );
      }
      return words.flatMap((field, at) => (at % 2 === 0 ? decodeNote(hash, field, words[at + 1]!) : []));
    } catch (error) {
      if (!isReplyError(error, 'NOPERM')) throw error;
      doubts.add(
        'This user may not read all the notes that clients leave of rare calls. Grant it `~*:ks*:notes`.',
      );
      return [];
    }
  };
  const stored = (await fanOutOver(hashes, read)).flat().filter(({ call }) => call.at > Date.now() - lastsMs);
  return { stored: stored.sort((a, b) => b.call.at - a.call.at), doubts: [...doubts] };
}

/**
 * Notes a call on a key, for all keys of its type that are `like` it. The hash of notes is named after the same start
 * of the key's name as the collector's index, so that the Redis user has the right to it.
 */
export function writeNote(
  { connection, name }: StoredKey,
  { type, like }: { type: string; like: Bytes },
  call: NotedCall,
): Promise<void> {
  const about = [type as Bytes, like];
  return indexOf(connection).onStart(name, (start) =>
    storeNote(connection, { hash: notesNamedAfter(start), about, call }, NOTE_MS),
  );
}

/** Whether a name, or a likeness, matches a pattern whose keys the operator has declared to be used by the same code. */
export type IsOfOneKind = (name: Bytes) => boolean;

async function notesLike({ connection, name }: StoredKey, isOfItsKind?: IsOfOneKind): Promise<Found> {
  const starts = new Set([connection.prefix, ...possibleStartsOf(name)]);
  const { stored, doubts } = await notesIn(connection, [...starts].map(notesNamedAfter), NOTE_MS);
  const concernsKey = (like: Bytes): boolean => isLike(name, isOfItsKind?.(like) ? widened(like) : like);
  return {
    stored: stored.filter(({ about: [, like] }) => like !== undefined && concernsKey(like)),
    doubts,
  };
}

/** The notes about keys of `type` that are like this one, newest first, and why some may be missing. */
export async function readNotes(
  key: StoredKey,
  type: string,
  isOfItsKind?: IsOfOneKind,
): Promise<{ notes: Note[]; doubts: string[] }> {
  const { stored, doubts } = await notesLike(key, isOfItsKind);
  const ofType = stored.filter(({ about }) => about[0] === type || about[0] === ANY_TYPE);
  return { notes: ofType.map(({ about, call }) => ({ ...call, like: toName(about[1]!) })), doubts };
}

export async function notesOn(key: StoredKey, type: string): Promise<Note[]> {
  return (await readNotes(key, type)).notes;
}

/**
 * Records a call that a sharded key has rejected. The record counts only while the key has the same generation of
 * shards.
 */
export async function writeRefusedCall({ key, manifest }: Layout, call: NotedCall): Promise<void> {
  const about = [destination(manifest)!.id as Bytes];
  await storeNote(key.connection, { hash: key.names.refused, about, call }, REFUSAL_MS);
}

/** The calls that the key has rejected since it got its present shards, newest first. */
export async function refusedCallsOf({ key, manifest }: Layout): Promise<NotedCall[]> {
  const home = destination(manifest);
  if (!home || home.plain) return [];
  const { stored } = await notesIn(key.connection, [key.names.refused], REFUSAL_MS);
  return stored.filter(({ about }) => about[0] === home.id).map(({ call }) => call);
}

/** Removes the records of a key's rejected calls, and the notes about keys like it. Resolves to how many it removed. */
export async function forgetNotes(key: StoredKey): Promise<number> {
  const { connection, names } = key;
  const found = await Promise.all([notesLike(key), notesIn(connection, [names.refused], REFUSAL_MS)]);
  const stored = found.flatMap((one) => one.stored);
  await fanOutOver(stored, ({ hash, field }) => connection.call('HDEL', hash, field));
  return stored.length;
}

/** Such as: EVAL (script reserve), by api at 2027-01-05T09:30:00Z. It is safe to print. */
export function describeCall({ command, script, client, at }: NotedCall): string {
  const show = (text: string): string => printable(toBytes(text));
  const ofScript = script === undefined ? '' : ` (script ${show(script)})`;
  const time = new Date(at).toISOString().replace(/\.\d+/, '');
  return `${show(command)}${ofScript}, by ${client === '' ? 'a client with no name' : show(client)} at ${time}`;
}
