import { reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { EVALS, RENAMES, SCRIPTS } from '../commands/command-lists';
import type { Likeness } from '../layout/likeness';
import { StoredKey, typeNameOf } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { ANY_TYPE, type Need, type NotedCall, writeNote, writeRefusedCall } from '../protocol/notes';
import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isConnectionFailure } from '../redis/failures';
import { slotOf } from '../redis/slots';
import type { Survival } from '../redis/spelling';
import type { CommandWords } from '../redis/transport';
import { atMost } from '../waiting';
import type { Attempt } from './job-task';
import { keysReachedBy } from './reached-keys';
import { countIfUnsupported, NEEDS_MARK, UNSUPPORTED_MARK, Unsupported } from './unsupported';
import type { TurnControl } from './scheduler/task';
import { peekScript } from './scripts/user-script';
import type { Session } from './session';

// Writes *notes*: records in Redis that tell the operator's tools of calls which a sharded key would refuse, or has
// refused. A note that cannot be written never fails the call. Few calls lead to a note, and the reply to such a call
// waits briefly for it, since a process that quits right afterwards would otherwise leave none.

const RENEW_NOTE_MS = 600_000;
const RENEW_REFUSAL_MS = 10_000;
const TRY_AGAIN_MS = 5000;
const LONGEST_WAIT_MS = 250;
const LONGEST_NAME = 100;

/** Follows the name of a command that was sent inside a transaction. */
export const IN_MULTI = ' in MULTI';

export const NEED_OF = { 'shards that are together': 'together', 'no shards': 'plain' } as const;

/** A script's SHA1, or a function's name. */
function scriptIdOf({ relay }: Session<unknown>, command: CommandWords | undefined): string | undefined {
  if (!command || !SCRIPTS.has(command.name)) return undefined;
  const known = EVALS.has(command.name) ? peekScript(relay, command) : undefined;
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

async function notedCallFor({ relay, caller }: Session<unknown>, sighting: Sighting): Promise<NotedCall> {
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

/**
 * The subject of a note: see `NoteLimit`. It includes `isSure`, because a name such as cart:count may be of another
 * type than cart:1, and must not use up that one's note.
 */
function subjectOf(
  { caller }: Session<unknown>,
  { command, needs, scriptId }: Omit<Sighting, 'key'>,
  { like, isSure }: Likeness,
): string {
  return `${caller.connection.database} ${command} ${needs} ${scriptId} ${isSure} ${like}`;
}

/** The key's type before the call. If it had none, the type after the call, which may have created the key. */
async function typeAround(key: StoredKey): Promise<string> {
  const before = typeNameOf(await key.load());
  return before === 'none' ? typeNameOf(await key.load()) : before;
}

/** Resolves to whether it has written the note. It does not for a key of a type that is never split. */
async function writeIfCollection(
  session: Session<unknown>,
  sighting: Sighting,
  { like, isSure }: Likeness,
): Promise<boolean> {
  const { connection } = session.caller;
  const { database } = connection;
  const key = new StoredKey(connection, sighting.key);
  const [found, call] = await Promise.all([typeAround(key), notedCallFor(session, sighting)]);
  const type = found === 'none' && isSure ? ANY_TYPE : collectionType(found)?.name;
  if (type === undefined || connection.database !== database) return false;
  await writeNote(key, { type, like }, call);
  return true;
}

/**
 * Leaves a note if some layout of `keys` would refuse `command`. Call it just before the command is sent. If it
 * writes a note, it gives a promise that the call's reply has to wait for. That promise never rejects.
 */
export function noteUnlessItSurvives(
  session: Session<unknown>,
  command: CommandWords,
  keys: readonly Bytes[],
  { survival, isInTransaction = false }: { survival: Survival; isInTransaction?: boolean },
): Promise<void> | undefined {
  if (survival === 'any shards' || keys.length === 0) return undefined;
  const { scope } = session;
  const needs = NEED_OF[survival];
  const scriptId = scriptIdOf(session, command);
  const name = isInTransaction && scriptId === undefined ? command.name + IN_MULTI : command.name;
  const isRefusedRename = needs === 'plain' && RENAMES.has(command.name);
  const renamedTo = isRefusedRename ? String(command.args[1]).slice(0, LONGEST_NAME) : undefined;
  const { noteLimit } = scope;
  const writes: Promise<void>[] = [];
  for (const key of keys) {
    const likeness = scope.likenessOf(key);
    const sighting = { key, command: name, needs, scriptId, renamedTo };
    const subject = subjectOf(session, sighting, likeness);
    if (!noteLimit.admits(subject, RENEW_NOTE_MS)) continue;
    const settle = (isDone: boolean): void => {
      if (!isDone) noteLimit.admitAgainIn(subject, TRY_AGAIN_MS);
    };
    const writing = writeIfCollection(session, sighting, likeness);
    // A user who may not write the note need not try again soon.
    writes.push(writing.then(settle, (error: unknown) => settle(!isConnectionFailure(error))));
  }
  return writes.length > 0 ? atMost(LONGEST_WAIT_MS, Promise.all(writes)) : undefined;
}

/** As `noteUnlessItSurvives`, for the keys that a command reaches without naming them. */
export function noteReachedKeys(
  session: Session<unknown>,
  command: CommandWords,
  { isInTransaction = false } = {},
): Promise<void> | undefined {
  const keys = keysReachedBy(session, command, { isInTransaction });
  return noteUnlessItSurvives(session, command, keys, { survival: 'no shards', isInTransaction });
}

/** Whether `noteReachedKeys` would write a note for this script. */
export function isNoteOfReachedKeysDue(session: Session<unknown>, command: CommandWords): boolean {
  const { scope } = session;
  return keysReachedBy(session, command).some((key) => {
    const call = { command: command.name, needs: 'plain', scriptId: scriptIdOf(session, command) } as const;
    return scope.noteLimit.isDue(subjectOf(session, call, scope.likenessOf(key)));
  });
}

/** The same attempt, which leaves a note if it has to. */
export function withNote(
  session: Session<unknown>,
  command: CommandWords,
  keys: readonly Bytes[],
  survival: Survival,
  attempt: Attempt,
): Attempt {
  if (survival === 'any shards') return attempt;
  const run = (turn: TurnControl): Promise<unknown> => {
    const ofNamed = noteUnlessItSurvives(session, command, keys, { survival });
    const ofReached = noteReachedKeys(session, command);
    const running = attempt.run(turn);
    return ofNamed || ofReached ? running.finally(() => ofNamed).finally(() => ofReached) : running;
  };
  return { plan: attempt.plan, run };
}

/**
 * Records an unsupported call beside its key, and also as a note, so that keys like it are not split in the same way.
 */
async function recordRefusal(session: Session<unknown>, sighting: Sighting): Promise<void> {
  const { connection } = session.caller;
  const { database } = connection;
  const [layout, call] = await Promise.all([
    reloadLayout(connection, sighting.key),
    notedCallFor(session, sighting),
  ]);
  if (!whereaboutsIn(layout) || connection.database !== database) return;
  const { like } = session.scope.likenessOf(sighting.key);
  await Promise.all([
    writeRefusedCall(layout, call),
    writeNote(layout.key, { type: layout.manifest.type!, like }, call),
  ]);
}

/**
 * Counts and records a call's error, if keyshard itself turned the call down. `commands` are the call's one command,
 * or those of its transaction. `answer` is called at once, or after a short wait for the record to be written.
 */
export function reportIfUnsupported(
  session: Session<unknown>,
  commands: readonly CommandWords[],
  error: unknown,
  answer?: () => void,
): void {
  countIfUnsupported(commands.length === 1 ? commands[0]!.name : 'EXEC', error);
  const recording = error instanceof Unsupported ? tellOfRefusal(session, commands, error) : undefined;
  if (recording) void atMost(LONGEST_WAIT_MS, recording).then(answer);
  else answer?.();
}

/**
 * Makes an unsupported call known to a running move, and records it unless that was done lately. It gives a promise,
 * which never rejects, only if it writes a record.
 */
function tellOfRefusal(
  session: Session<unknown>,
  commands: readonly CommandWords[],
  { key, commandName: command, needs }: Unsupported,
): Promise<void> | undefined {
  const { connection } = session.caller;
  // A move watches the server's count of WRONGTYPE errors, to find callers that it breaks. This call never reached
  // the server, so an HEXISTS on the fence causes such an error, and names the call in its field.
  connection
    .call('HEXISTS', key, toBytes(UNSUPPORTED_MARK + command + NEEDS_MARK + needs))
    .catch(() => undefined);

  const subject = `${connection.database} refused ${command} ${key}`;
  if (!session.scope.noteLimit.admits(subject, RENEW_REFUSAL_MS)) return undefined;
  const scriptId = scriptIdOf(
    session,
    commands.find(({ name }) => name === command),
  );
  return recordRefusal(session, { key, command, needs, scriptId }).catch(() => undefined);
}
