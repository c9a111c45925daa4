import { deleteIfEmpty } from '../../collections/emptiness';
import { reloadLayout } from '../../collections/layout-cache';
import { LOSES_LAYOUTS } from '../../commands/command-lists';
import { prepare } from '../../commands/table';
import { traitsOf } from '../../commands/traits';
import type { Layout } from '../../layout/stored-key';
import { staleLayout } from '../../protocol/move';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { CommandWords, Request } from '../../redis/transport';
import type { Places } from '../job-task';
import { argumentsOf, type Session } from '../session';
import { isOnOneField } from './on-cluster';
import { stageable } from './staged-calls';
import { isMalformed, refused, type Step } from './steps';

// Decides what the commands of a transaction can do on a sharded key.

/** What each command becomes. It rejects if one cannot be part of a transaction on its key. */
export async function stepsOf<Raw>(
  session: Session<Raw>,
  body: readonly Request<Raw>[],
  places: Places,
): Promise<Step<Raw>[]> {
  const { caller, scope } = session;
  const steps: Step<Raw>[] = [];
  let losesLayouts: Request<Raw> | undefined;
  for (const request of body) {
    const { name } = request;
    const traits = traitsOf(name);
    if (LOSES_LAYOUTS.has(name)) losesLayouts ??= request;
    const layout = scope
      .keysOf(request, traits)
      .map((key) => places.get(key))
      .find(Boolean);
    if (!layout) {
      steps.push({ request });
      continue;
    }
    if (losesLayouts) {
      throw refused(name, layout.key.name, `cannot follow ${losesLayouts.name} in a transaction`);
    }
    const call = traits.command && stageable(caller, name, argumentsOf(request), layout);
    if (!call) throw await whyNot(request, layout);
    if (!(call instanceof Error)) steps.push({ request, call });
    else steps.push(isMalformed(request) ? { request } : { request, failure: call });
  }
  return steps;
}

/** The error for a command that a sharded key does not take in a transaction, unless the key turns out not to be one. */
async function whyNot({ name }: CommandWords, layout: Layout): Promise<Error> {
  const { key, manifest, stored } = layout;
  const { type, takesEmptyName } = traitsOf(name);
  const isOfOtherType = type !== undefined && type.name !== manifest.type;
  const now = await (isOfOtherType || takesEmptyName
    ? deleteIfEmpty(key)
    : reloadLayout(key.connection, key.name));
  return now.stored === stored
    ? refused(name, key.name, 'cannot be part of a transaction on it')
    : staleLayout();
}

/** The fields that a command names, if it could be part of a transaction on a sharded key. */
function stageableFields(
  { caller, scope }: Session<unknown>,
  command: CommandWords,
): readonly Bytes[] | undefined {
  const traits = traitsOf(command.name);
  if (!traits.command || scope.keysOf(command, traits).length === 0) return undefined;
  try {
    return prepare(caller, command.name, argumentsOf(command)).staging?.fields;
  } catch {
    // It fails on any key.
    return [];
  }
}

/** Marks the commands that will still work after a split. The rehearsal reports every unmarked one. */
export function markSurvivors<Raw>(
  session: Session<Raw>,
  body: readonly Request<Raw>[],
  mayUseOneShard: boolean,
): void {
  const fieldLists = body.map((request) => stageableFields(session, request));
  if (session.caller.connection.obeysSlots && !(mayUseOneShard && isOnOneField(fieldLists))) return;
  body.forEach((request, at) => {
    if (fieldLists[at]) request.markSurviving();
  });
}

/** Whether every command is on `key` alone, and none can empty it. Such a transaction needs nothing after its EXEC. */
export function onlyKeepsOrAdds(body: readonly CommandWords[], key: Bytes): boolean {
  return body.every(({ name, args }) => {
    const { command, type } = traitsOf(name);
    if (!command || command.keys || toBytes(args[0] ?? '') !== key) return false;
    const removesElements = command.effect === 'shrink' && type !== undefined;
    return !removesElements;
  });
}

/** Whether it is TTL commands and at most one command on one field, all on the key of `layout`. */
export function isOneCallAndTtls(
  session: Session<unknown>,
  body: readonly CommandWords[],
  layout: Layout,
): boolean {
  let fields = 0;
  for (const command of body) {
    const args = argumentsOf(command);
    const isOnKey = traitsOf(command.name).command !== undefined && args[0] === layout.key.name;
    const call = isOnKey ? stageable(session.caller, command.name, args, layout) : undefined;
    if (!call || call instanceof Error) return false;
    fields += call.fields.length;
  }
  return fields <= 1;
}
