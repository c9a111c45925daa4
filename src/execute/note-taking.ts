import { reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { EVALS, RENAMES, SCRIPTS } from '../commands/command-lists';
import { StoredKey } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { type Need, type NotedCall, writeNote, writeRefusal } from '../protocol/notes';
import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isConnectionFailure } from '../redis/failures';
import { slotOf } from '../redis/slots';
import type { Survival } from '../redis/spelling';
import type { CommandWords } from '../redis/transport';
import { countIfRefusal, NEEDS_MARK, REFUSAL_MARK, Unsupported } from './refusals';
import { scriptOf } from './scripts/user-script';
import type { Session } from './session';

// Tells the operator's tools of calls that a sharded key would refuse, or has refused. No call waits for this, and none
// fails for it.

const RENEW_NOTE_MS = 600_000;
const RENEW_REFUSAL_MS = 10_000;
const TRY_AGAIN_MS = 1000;
const LONGEST_NAME = 100;

/** Follows the name of a command that was sent inside a transaction. */
export const IN_MULTI = ' in MULTI';

export const NEED_OF = { 'shards that are together': 'together', 'no shards': 'plain' } as const;

/** A script's SHA1, or a function's name. */
function scriptIdOf({ relay }: Session<unknown>, command: CommandWords | undefined): string | undefined {
  if (!command || !SCRIPTS.has(command.name)) return undefined;
  const known = EVALS.has(command.name) ? scriptOf(relay, command) : undefined;
  return known?.sha ?? String(command.args[0] ?? '').slice(0, LONGEST_NAME);
}

async function clientName(connection: Connection, key: Bytes): Promise<string> {
  const name = await connection.send<Bytes | null>(slotOf(key), 'CLIENT', ['GETNAME']).catch(() => null);
  return name === null ? '' : toText(name).slice(0, LONGEST_NAME);
}

/** What is known of a call without asking Redis. */
interface Sighting {
  readonly key: Bytes;
  readonly command: string;
  readonly needs: Need;
  readonly scriptId: string | undefined;
  readonly renamedTo?: string | undefined;
}

async function completed({ relay, caller }: Session<unknown>, sighting: Sighting): Promise<NotedCall> {
  const { key, command, needs, scriptId, renamedTo } = sighting;
  const script = scriptId && (relay.definedScript?.(scriptId)?.name ?? scriptId);
  return {
    command,
    needs,
    script,
    renamedTo,
    client: await clientName(caller.connection, key),
    at: Date.now(),
  };
}

/** Resolves to false if the key did not exist, before the call or after it. Nobody knows then whether it is one that can be split. */
async function writeIfCollection(
  session: Session<unknown>,
  sighting: Sighting,
  like: Bytes,
): Promise<boolean> {
  const { connection } = session.caller;
  const { database } = connection;
  const readType = (): Promise<string> => connection.call('TYPE', sighting.key);
  const [typeBefore, call] = await Promise.all([readType(), completed(session, sighting)]);
  const type = typeBefore === 'none' ? await readType() : typeBefore;
  if (type === 'none' || connection.database !== database) return false;
  if (collectionType(type)) await writeNote(new StoredKey(connection, sighting.key), { type, like }, call);
  return true;
}

/** Call it just before `command` is sent to `keys`, which are plain. It leaves a note if some sharded key would refuse that. */
export function noteUnlessItSurvives(
  session: Session<unknown>,
  command: CommandWords,
  keys: readonly Bytes[],
  { survival, isInTransaction = false }: { survival: Survival; isInTransaction?: boolean },
): void {
  if (survival === 'any shards') return;
  const { scope, caller } = session;
  const needs = NEED_OF[survival];
  const scriptId = scriptIdOf(session, command);
  const name = isInTransaction && scriptId === undefined ? command.name + IN_MULTI : command.name;
  const renamedTo =
    needs === 'plain' && RENAMES.has(command.name)
      ? String(command.args[1]).slice(0, LONGEST_NAME)
      : undefined;
  for (const key of keys) {
    const { like, isSure } = scope.likenessOf(key);
    // A name such as cart:count may be of another type than cart:1, and must not stand in for it.
    const kind = `${caller.connection.database} ${name} ${needs} ${scriptId} ${isSure} ${like}`;
    if (!scope.noteLimit.admits(kind, RENEW_NOTE_MS)) continue;
    const tryAgainIf = (isWorthIt: boolean): void => {
      if (isWorthIt) scope.noteLimit.admitAgainIn(kind, TRY_AGAIN_MS);
    };
    writeIfCollection(session, { key, command: name, needs, scriptId, renamedTo }, like).then(
      (isSettled) => tryAgainIf(!isSettled),
      (error: unknown) => tryAgainIf(isConnectionFailure(error)),
    );
  }
}

/** Records it beside the key, and as a note, so that keys like it are not split in the same way. */
async function recordRefusal(session: Session<unknown>, sighting: Sighting): Promise<void> {
  const { connection } = session.caller;
  const { database } = connection;
  const [layout, call] = await Promise.all([
    reloadLayout(connection, sighting.key),
    completed(session, sighting),
  ]);
  if (!whereaboutsIn(layout) || connection.database !== database) return;
  const { like } = session.scope.likenessOf(sighting.key);
  await Promise.all([
    writeRefusal(layout, call),
    writeNote(layout.key, { type: layout.manifest.type!, like }, call),
  ]);
}

/** For the error that a call has failed with. `commands` are the call's one command, or those of its transaction. */
export function reportIfRefusal(
  session: Session<unknown>,
  commands: readonly CommandWords[],
  error: unknown,
): void {
  countIfRefusal(commands.length === 1 ? commands[0]!.name : 'EXEC', error);
  if (!(error instanceof Unsupported)) return;
  const { connection } = session.caller;
  const { key, commandName: command, needs } = error;
  // A move watches the server's count of WRONGTYPE errors for callers that it breaks. The server has seen nothing of
  // this call, so the fence is made to give one.
  connection
    .call('HEXISTS', key, toBytes(REFUSAL_MARK + command + NEEDS_MARK + needs))
    .catch(() => undefined);

  const scriptId = scriptIdOf(
    session,
    commands.find(({ name }) => name === command),
  );
  if (!session.scope.noteLimit.admits(`${connection.database} refused ${command} ${key}`, RENEW_REFUSAL_MS))
    return;
  recordRefusal(session, { key, command, needs, scriptId }).catch(() => undefined);
}
