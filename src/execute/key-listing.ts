import { typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import { isWord } from '../commands/parsing';
import { parseCompanion } from '../layout/names';
import { KEY_LISTINGS, RANDOM_TRIES, TYPES_IN_DOUBT } from '../protocol/together/key-listings';
import { luaOf } from '../protocol/together/module';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { CommandWords, Outgoing, Relay, Request } from '../redis/transport';
import { argumentsOf, type Session } from './session';

const TYPES_IN_FLIGHT = 256;

/**
 * Lists keys as if none were sharded.
 * KEYS: none.  ARGV: 1 and up, a SCAN or a RANDOMKEY in full.  Reply: the command's.
 */
const LIST_AS_PLAIN = `${luaOf([KEY_LISTINGS])}
return listKeys(ARGV, function() return false end)` as Bytes;

/** Whether it is one of keyshard's own keys. A key that a repair has set aside is the user's to look at. */
function isOwn(name: Bytes): boolean {
  return name.includes(':ks') && parseCompanion(name)?.suffix.startsWith('aside.') === false;
}

/**
 * Leaves out keyshard's own keys, and sharded keys that are empty. With a `type`, it keeps only the keys of that
 * type.
 */
async function visible({ caller, scope }: Session<unknown>, names: Bytes[], type?: string): Promise<Bytes[]> {
  const { connection } = caller;
  const isShown = async (name: Bytes): Promise<boolean> => {
    const isInScope = scope.includes(name);
    if (!isInScope && type === undefined) return true;
    let actual = await connection.call<string>('TYPE', name);
    if (actual === 'string' && isInScope) actual = await typeOfKey(new LiveKey(connection, name));
    return type === undefined ? actual !== 'none' : actual === type;
  };
  const candidates = names.filter((name) => !isOwn(name));
  const shown = await fanOutOver(candidates, isShown, TYPES_IN_FLIGHT);
  return candidates.filter((_, at) => shown[at]);
}

async function matchingKeys<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  { replies }: Relay<Raw>,
): Promise<Raw> {
  const names = replies.decode(await request.send()) as Bytes[];
  return replies.encode(await visible(session, names), 'texts');
}

/**
 * RANDOMKEY. Drawing one of keyshard's own keys counts as drawing the user's key that it belongs to, since most keys
 * in the database may be keyshard's.
 */
async function randomKey<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  { replies }: Relay<Raw>,
): Promise<Raw> {
  const exists = async (name: Bytes): Promise<boolean> =>
    Number(await session.caller.connection.call('EXISTS', name)) === 1;
  for (let tries = 0; tries < RANDOM_TRIES; tries++) {
    const drawn = replies.decode(await request.send()) as Bytes | null;
    if (drawn === null) break;
    const [name] = await visible(session, [parseCompanion(drawn)?.key ?? drawn]);
    if (name !== undefined && (name === drawn || (await exists(name)))) return replies.encode(name, 'text');
  }
  return replies.encode(null, 'text');
}

/** The index of a SCAN's TYPE option, if it names a type that a fence hides or passes for. Otherwise -1. */
function typeFilterIn(args: Bytes[]): number {
  return args.findIndex(
    (word, at) =>
      at % 2 === 1 && isWord(word, 'TYPE') && TYPES_IN_DOUBT.includes(args[at + 1]?.toLowerCase() ?? ''),
  );
}

/** SCAN. The server takes a fence for a string, so a TYPE filter that this would mislead is applied here instead. */
async function scan<Raw>(session: Session<Raw>, request: Request<Raw>, relay: Relay<Raw>): Promise<Raw> {
  const args = argumentsOf(request);
  const typeAt = typeFilterIn(args);
  const outgoing =
    typeAt < 0 ? request : relay.prepare('SCAN', args.toSpliced(typeAt, 2), { inPlaceOf: request });
  const [cursor, names] = relay.replies.decode(await outgoing.send()) as [Bytes, Bytes[]];
  const shown = await visible(session, names, typeAt < 0 ? undefined : args[typeAt + 1]!.toLowerCase());
  return relay.replies.encode([cursor, shown], 'page');
}

/**
 * The script to send in place of a RANDOMKEY, or a SCAN by type, inside a transaction. The replies to those two could
 * not be corrected afterwards. Undefined for any other command.
 */
export function listingScript<Raw>(
  { relay, caller }: Session<Raw>,
  command: CommandWords,
): Outgoing<Raw> | undefined {
  const { name, args } = command;
  const isDraw = name === 'RANDOMKEY' && args.length === 0;
  const isScanByType = name === 'SCAN' && typeFilterIn(argumentsOf(command)) >= 0;
  if (!isDraw && !isScanByType) return undefined;
  const evalName = caller.connection.evalFor({ onlyReads: true });
  return relay.prepare(evalName, [LIST_AS_PLAIN, 0, name, ...argumentsOf(command)], { inPlaceOf: command });
}

/**
 * The result of SCAN or KEYS in a transaction, without keyshard's own keys. Sharded keys that are empty stay in it:
 * Redis cannot be asked about them afterwards, since the rest of the transaction may have changed them.
 */
export function withoutOwnKeys<Raw>({ replies }: Relay<Raw>, { name }: CommandWords, result: Raw): Raw {
  const reply = replies.decode(result);
  const usersKeys = (names: unknown): Bytes[] => (names as Bytes[]).filter((key) => !isOwn(key));
  if (name === 'KEYS') return replies.encode(usersKeys(reply), 'texts');
  const [cursor, names] = reply as [Bytes, Bytes[]];
  return replies.encode([cursor, usersKeys(names)], 'page');
}

/** SCAN, KEYS or RANDOMKEY, as if no key were sharded. `relay` may lead to one node of a cluster. */
export function listKeysAsPlain<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  relay = session.relay,
): Promise<Raw> {
  if (request.name === 'KEYS') return matchingKeys(session, request, relay);
  return request.name === 'RANDOMKEY' ? randomKey(session, request, relay) : scan(session, request, relay);
}
