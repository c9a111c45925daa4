import { typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import type { Reply } from '../commands/command';
import { isWord } from '../commands/parsing';
import { parseCompanion } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { Session } from './command-job';
import { argumentsOf, type Request } from './request';

const TYPES_IN_FLIGHT = 256;
const RANDOM_TRIES = 1000;

function isOwn(name: Bytes): boolean {
  return name.includes(':ks') && parseCompanion(name)?.suffix.startsWith('aside.') === false;
}

/** Leaves out keyshard's own keys and empty fences, and with a `type` every key of another. */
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

/** SCAN, KEYS or RANDOMKEY, as if no key were sharded. `wire` may lead to one node of a cluster. */
export async function listKeysAsPlain<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  wire = session.wire,
): Promise<Raw> {
  const ask = async (sent = request): Promise<Reply> => wire.decode(await sent.send());
  if (request.name === 'KEYS') return wire.encode(await visible(session, (await ask()) as Bytes[]), 'texts');
  if (request.name === 'RANDOMKEY') {
    for (let tries = 0; tries < RANDOM_TRIES; tries++) {
      const drawn = (await ask(wire.request('RANDOMKEY', argumentsOf(request)))) as Bytes | null;
      if (drawn === null) break;
      const [name] = await visible(session, [parseCompanion(drawn)?.key ?? drawn]);
      if (
        name !== undefined &&
        (name === drawn || Number(await session.caller.connection.call('EXISTS', name)) === 1)
      ) {
        return wire.encode(name, 'text');
      }
    }
    return wire.encode(null, 'text');
  }
  // The server takes a fence for a string.
  const args = argumentsOf(request);
  const typeAt = args.findIndex(
    (word, at) => at % 2 === 1 && isWord(word, 'TYPE') && /^(hash|z?set|string)$/i.test(args[at + 1] ?? ''),
  );
  const [cursor, names] = (await ask(
    typeAt < 0 ? request : wire.request('SCAN', args.toSpliced(typeAt, 2)),
  )) as [Bytes, Bytes[]];
  return wire.encode(
    [cursor, await visible(session, names, typeAt < 0 ? undefined : args[typeAt + 1]!.toLowerCase())],
    'page',
  );
}
