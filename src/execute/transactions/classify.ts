import { deleteIfEmpty } from '../../collections/emptiness';
import { reloadLayout } from '../../collections/layout-cache';
import { FEW_NAMES } from '../../commands/atomic';
import type { Call } from '../../commands/command';
import { EVALS, LOSES_LAYOUTS, RENAMES } from '../../commands/command-lists';
import { prepare } from '../../commands/table';
import { allKeysOf, traitsOf } from '../../commands/traits';
import type { Layout } from '../../layout/stored-key';
import { staleLayout } from '../../protocol/move';
import { isTogether, namesToPass } from '../../protocol/together/request';
import type { Bytes } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import type { Survival } from '../../redis/spelling';
import type { CommandWords, Request } from '../../redis/transport';
import type { Places } from '../job-task';
import { noteUnlessItSurvives } from '../note-taking';
import { leavesScope, leavingScope } from '../on-sharded-keys';
import { isScriptThatSurvives, refuseUnlessGone, ScriptCall } from '../scripts/script-call';
import { argumentsOf, type Session } from '../session';
import { isOnOneField } from './on-cluster';
import { isMalformed, NOTHING_APPLIED, refused, refusedAsSpread, type Step } from './steps';

// Decides what the commands of a transaction can do on a sharded key.

const NOT_IN_A_TRANSACTION = 'cannot be part of a transaction on it';

/**
 * A command of a transaction, with its keys that are in scope. `call` is set only for a command of the table that
 * names such a key: it is the prepared call, or the error in the arguments.
 */
export interface Examined<Raw> {
  readonly request: Request<Raw>;
  readonly keys: Bytes[];
  readonly args: Bytes[];
  readonly call: Call | CommandError | undefined;
}

export function examine<Raw>({ caller, scope }: Session<Raw>, request: Request<Raw>): Examined<Raw> {
  const traits = traitsOf(request.name);
  const keys = scope.keysOf(request, traits);
  if (!traits.command || keys.length === 0) return { request, keys, args: [], call: undefined };
  const args = argumentsOf(request);
  try {
    return { request, keys, args, call: prepare(caller, request.name, args, traits.command) };
  } catch (error) {
    if (error instanceof CommandError) return { request, keys, args, call: error };
    throw error;
  }
}

function isStageable({ call }: Examined<unknown>, layout: Layout): boolean {
  return call instanceof Error || (call?.staging !== undefined && !call.direct?.key.isOtherType(layout));
}

/**
 * Whether the library runs the transaction's commands on this key. On one server a script can reach spread shards
 * too, but has to be passed their names. If those are many, it is used only when some command cannot be staged.
 */
function needsLibrary(layout: Layout, body: readonly Examined<unknown>[]): boolean {
  if (!isTogether(layout)) return false;
  if (namesToPass(layout) <= FEW_NAMES) return true;
  return body.some((command) => command.keys.includes(layout.key.name) && !isStageable(command, layout));
}

/**
 * The error for a command that a sharded key does not take in a transaction. The key is loaded again first, and
 * deleted if it is empty and in the command's way. If it has changed, the error is a refusal, and the transaction
 * starts again.
 */
async function whyNot({ name }: CommandWords, layout: Layout): Promise<Error> {
  const { key, manifest, stored } = layout;
  const { command, type, takesEmptyName } = traitsOf(name);
  const isOfOtherType = type !== undefined && type.name !== manifest.type;
  const now = await (isOfOtherType || takesEmptyName
    ? deleteIfEmpty(key)
    : reloadLayout(key.connection, key.name));
  if (now.stored !== stored) return staleLayout();
  if (!command && !EVALS.has(name)) return refused(name, key.name, NOT_IN_A_TRANSACTION);
  return refusedAsSpread(name, layout, 'cannot be part of a transaction while its shards are spread');
}

/** As `whyNot`, for a rename to a name that is not in scope. */
async function whyNotRenamed(rename: CommandWords, layout: Layout | null | undefined): Promise<Error> {
  const hasChanged = layout && (await deleteIfEmpty(layout.key)).stored !== layout.stored;
  return hasChanged ? staleLayout() : leavingScope(rename, NOTHING_APPLIED);
}

/** It rejects if the script cannot run on its keys. */
async function stepOfScript<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  places: Places,
  isSharded: (key: Bytes) => boolean,
): Promise<Step<Raw>> {
  const call = ScriptCall.of(session, request);
  if (!(call instanceof ScriptCall)) return { kind: 'as it is', request, sentAs: call };
  try {
    return {
      kind: 'wrapped',
      request,
      call,
      needs: call.needs(isSharded, NOTHING_APPLIED),
      keys: call.lists.KEYS,
    };
  } catch (error) {
    return refuseUnlessGone(places, error);
  }
}

/** What each command becomes. It rejects if one cannot be part of a transaction on its key. */
export async function stepsOf<Raw>(
  session: Session<Raw>,
  body: readonly Examined<Raw>[],
  places: Places,
): Promise<Step<Raw>[]> {
  // The keys on which the library runs every command. A rename adds its new name.
  const inLibrary = new Set<Bytes>();
  for (const [key, layout] of places) if (layout && needsLibrary(layout, body)) inLibrary.add(key);

  const steps: Step<Raw>[] = [];
  let losesLayouts: Request<Raw> | undefined;
  for (const command of body) {
    const { request, keys, args, call } = command;
    const { name } = request;
    if (LOSES_LAYOUTS.has(name)) losesLayouts ??= request;
    const sharded = keys.find((key) => inLibrary.has(key) || places.get(key));
    const spread = keys.map((key) => (inLibrary.has(key) ? null : places.get(key))).find(Boolean);
    if (sharded === undefined || isMalformed(request)) {
      steps.push({ kind: 'as it is', request });
    } else if (losesLayouts) {
      throw refused(name, sharded, `cannot follow ${losesLayouts.name} in a transaction`);
    } else if (call instanceof Error) {
      steps.push({ kind: 'failing', request, failure: call });
    } else if (EVALS.has(name) && !spread) {
      const step = await stepOfScript(session, request, places, (key) => inLibrary.has(key));
      if (step.kind === 'wrapped') for (const [, to] of step.needs.renames) inLibrary.add(to);
      steps.push(step);
    } else if (call?.beyondScripts !== undefined) {
      throw refused(`${name} ${call.beyondScripts}`, sharded, NOT_IN_A_TRANSACTION);
    } else if (!call) {
      const layout = places.get(sharded);
      throw layout ? await whyNot(request, layout) : refused(name, sharded, NOT_IN_A_TRANSACTION);
    } else if (leavesScope(request, session.scope)) {
      throw await whyNotRenamed(request, places.get(sharded));
    } else if (spread) {
      if (!isStageable(command, spread)) throw await whyNot(request, spread);
      steps.push({ kind: 'staged', request, call, layout: spread });
    } else {
      if (RENAMES.has(name)) inLibrary.add(args[1]!);
      steps.push({ kind: 'in a script', request, call, args, keys: allKeysOf(request) });
    }
  }
  return steps;
}

/**
 * The fields that a command names. Undefined if it could not be part of a transaction on spread shards. A command
 * with bad arguments fails on any layout, and so counts as naming none.
 */
function stageableFields({ call }: Examined<unknown>): readonly Bytes[] | undefined {
  return call instanceof Error ? [] : call?.staging?.fields;
}

function survivesTogether(session: Session<unknown>, { request, call }: Examined<unknown>): boolean {
  if (!call) return isScriptThatSurvives(session, request);
  return call instanceof Error || (call.beyondScripts === undefined && !leavesScope(request, session.scope));
}

function survivalUnlessSpread(session: Session<unknown>, command: Examined<unknown>): Survival {
  return survivesTogether(session, command) ? 'shards that are together' : 'no shards';
}

/**
 * Marks each command with the layouts that would take it, for a rehearsal. It also leaves a note of each command that
 * some layout would refuse, and resolves once the notes are written.
 */
export function markSurvivors<Raw>(
  session: Session<Raw>,
  body: readonly Examined<Raw>[],
  mayUseOneShard: boolean,
): Promise<unknown> {
  const fieldLists = body.map(stageableFields);
  const maySpread = !session.caller.connection.obeysSlots || (mayUseOneShard && isOnOneField(fieldLists));
  const notes = body.flatMap((command, at) => {
    const { request, keys } = command;
    const survival = maySpread && fieldLists[at] ? 'any shards' : survivalUnlessSpread(session, command);
    const isRefusable = keys.length > 0 && traitsOf(request.name).isKnown;
    if (isRefusable || survival !== 'no shards') request.markSurviving(survival);
    return noteUnlessItSurvives(session, request, keys, { survival, isInTransaction: true }) ?? [];
  });
  return Promise.all(notes);
}
