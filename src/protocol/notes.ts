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

// Clients leave *notes* in Redis of the calls that a sharded key would refuse, so that no split breaks a rare one. A call
// that a sharded key has refused is recorded in the same form, beside that key. docs/format.md describes both.

export const NOTES_SUFFIX = 'notes';
/** Long enough for a job that runs once a month. */
const NOTE_MS = 35 * DAY_MS;
const REFUSAL_MS = 7 * DAY_MS;
/** So that the notes are never a big key. */
const MOST_NOTES = 1000;

/** The type in a note about a key that did not exist. */
export const ANY_TYPE = 'any';

/** What a call needs of a key: that its shards are together, or that it has none. */
export type Need = 'together' | 'plain';

/** A call that some sharded keys do not take. It never has a value. */
export interface NotedCall {
  command: string;
  needs: Need;
  /** A script's name from `defineCommand`, or else its SHA1; or a function's name. */
  script?: string;
  /** For a rename: a name that it gave to such a key, and that is not among the client's `keys`. */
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

/** One field of a hash of notes. `about` is a type and a likeness; for a refusal, the id of the key's generation. */
interface Entry {
  readonly hash: Bytes;
  readonly field: Bytes;
  readonly about: Bytes[];
  readonly call: NotedCall;
}

/**
 * Writes an entry, unless the hash is full of entries that still count. It declares no flags, so that a replica gives no
 * error, which the application's `reconnectOnError` would hear of. After the first write, a full server takes the others.
 * KEYS: 1 the hash.
 * ARGV: 1 the field, 2 its value, which starts with the time, 3 for how long an entry counts, 4 the time now.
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

/** KEYS: 1 the hash.  Reply: its fields and values in one list, whatever the client's protocol. */
const readAll = defineScript('reads', `return redis.call('HGETALL', KEYS[1])`);

function notesNamedAfter(start: Bytes): Bytes {
  return new KeyNames(start).companion(NOTES_SUFFIX);
}

async function writeEntry(
  connection: Connection,
  { hash, about, call }: Omit<Entry, 'field'>,
  lastsMs: number,
): Promise<void> {
  const { command, needs, script = null, renamedTo = null, client, at } = call;
  // A string of Bytes is one in JSON too.
  const field = JSON.stringify([toBytes(command), needs, ...about]) as Bytes;
  const value = toBytes(JSON.stringify([at, client, script, renamedTo]));
  await connection.run(write, slotOf(hash), [hash], [field, value, lastsMs, at]);
}

/** Empty for a field that a later release, or someone else, has written in another form. */
function decodeEntry(hash: Bytes, field: Bytes, value: Bytes): Entry[] {
  try {
    const [command, needs, ...about] = JSON.parse(field) as [Bytes, Need, ...Bytes[]];
    const [at, client, script, renamedTo] = JSON.parse(toText(value)) as [
      number,
      string,
      ...(string | null)[],
    ];
    const texts = [command, client, script ?? '', renamedTo ?? '', ...about];
    if (!Number.isSafeInteger(at) || texts.some((text) => typeof text !== 'string')) return [];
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
  /** Those that still count, newest first. */
  readonly entries: Entry[];
  /** Why there may be calls that they do not show. */
  readonly doubts: string[];
}

async function entriesIn(connection: Connection, hashes: Bytes[], lastsMs: number): Promise<Found> {
  const doubts = new Set<string>();
  const read = async (hash: Bytes): Promise<Entry[]> => {
    try {
      if (Number(await connection.call('EXISTS', hash)) === 0) return [];
      const words = await connection.run<Bytes[]>(readAll, slotOf(hash), [hash]);
      if (words.length >= 2 * MOST_NOTES) {
        doubts.add(
          `Clients have left ${formatCount(MOST_NOTES)} notes, and can leave no more, so a rare call may be missed. Rehearse for longer.`,
        );
      }
      return words.flatMap((field, at) => (at % 2 === 0 ? decodeEntry(hash, field, words[at + 1]!) : []));
    } catch (error) {
      if (!isReplyError(error, 'NOPERM')) throw error;
      doubts.add(
        'This user may not read all the notes that clients leave of rare calls. Grant it `~*:ks*:notes`.',
      );
      return [];
    }
  };
  const entries = (await fanOutOver(hashes, read))
    .flat()
    .filter(({ call }) => call.at > Date.now() - lastsMs);
  return { entries: entries.sort((a, b) => b.call.at - a.call.at), doubts: [...doubts] };
}

/** Notes a call on `key` for all keys of its type that are `like` it. The notes are named as this user's index is. */
export function writeNote(
  { connection, name }: StoredKey,
  { type, like }: { type: string; like: Bytes },
  call: NotedCall,
): Promise<void> {
  const about = [type as Bytes, like];
  return indexOf(connection).onStart(name, (start) =>
    writeEntry(connection, { hash: notesNamedAfter(start), about, call }, NOTE_MS),
  );
}

/** Whether a name, or a likeness, is under a pattern by which an operator has said that the same code uses many keys. */
export type IsOfOneKind = (name: Bytes) => boolean;

async function entriesLike({ connection, name }: StoredKey, isOfItsKind?: IsOfOneKind): Promise<Found> {
  const starts = new Set([connection.prefix, ...possibleStartsOf(name)]);
  const { entries, doubts } = await entriesIn(connection, [...starts].map(notesNamedAfter), NOTE_MS);
  const concernsKey = (like: Bytes): boolean => isLike(name, isOfItsKind?.(like) ? widened(like) : like);
  return {
    entries: entries.filter(({ about: [, like] }) => like !== undefined && concernsKey(like)),
    doubts,
  };
}

/** The notes about keys of `type` that are like this one, newest first, and why some may be missing. */
export async function readNotes(
  key: StoredKey,
  type: string,
  isOfItsKind?: IsOfOneKind,
): Promise<{ notes: Note[]; doubts: string[] }> {
  const { entries, doubts } = await entriesLike(key, isOfItsKind);
  const ofType = entries.filter(({ about }) => about[0] === type || about[0] === ANY_TYPE);
  return { notes: ofType.map(({ about, call }) => ({ ...call, like: toName(about[1]!) })), doubts };
}

export async function notesOn(key: StoredKey, type: string): Promise<Note[]> {
  return (await readNotes(key, type)).notes;
}

/** It counts only while the key has these shards. */
export async function writeRefusal({ key, manifest }: Layout, call: NotedCall): Promise<void> {
  const about = [destination(manifest)!.id as Bytes];
  await writeEntry(key.connection, { hash: key.names.refused, about, call }, REFUSAL_MS);
}

/** The calls that a key's present shards have refused, newest first. */
export async function refusalsBy({ key, manifest }: Layout): Promise<NotedCall[]> {
  const home = destination(manifest);
  if (!home || home.plain) return [];
  const { entries } = await entriesIn(key.connection, [key.names.refused], REFUSAL_MS);
  return entries.filter(({ about }) => about[0] === home.id).map(({ call }) => call);
}

/** Removes a key's refusals, and the notes about keys like it. Resolves to their number. */
export async function forgetNotes(key: StoredKey): Promise<number> {
  const { connection, names } = key;
  const found = await Promise.all([entriesLike(key), entriesIn(connection, [names.refused], REFUSAL_MS)]);
  const entries = found.flatMap((one) => one.entries);
  await fanOutOver(entries, ({ hash, field }) => connection.call('HDEL', hash, field));
  return entries.length;
}

/** Such as: EVAL (script reserve), by api at 2027-01-05T09:30:00Z. It is safe to print. */
export function describeCall({ command, script, client, at }: NotedCall): string {
  const show = (text: string): string => printable(toBytes(text));
  const ofScript = script === undefined ? '' : ` (script ${show(script)})`;
  const time = new Date(at).toISOString().replace(/\.\d+/, '');
  return `${show(command)}${ofScript}, by ${client === '' ? 'a client with no name' : show(client)} at ${time}`;
}
