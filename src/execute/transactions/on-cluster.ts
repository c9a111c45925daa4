import { assertCurrent } from '../../collections/checks';
import { LiveKey } from '../../collections/live-key';
import { restsOnPlain } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import { isRefusal } from '../../protocol/move';
import type { Bytes } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import { allEnded } from '../../redis/fan-out';
import { ABORTED } from '../guards';
import type { Session } from '../session';
import { fieldsOfStep, runByItself, stageAll, type StagedStep } from './staged-calls';
import { isMalformed, refusedAsSpread, sharedOut, type Step } from './steps';

// A transaction on spread shards where a MULTI must stay in one slot.

/**
 * Whether spread shards on a cluster can take a transaction. They can if its commands on fields all name the same one
 * field and stand next to each other, with only TTL commands before and after. Each of `fieldLists` has the fields of
 * one command: none for a TTL command, and undefined for a command that cannot be staged.
 */
export function isOnOneField(fieldLists: (readonly Bytes[] | undefined)[]): boolean {
  if (fieldLists.includes(undefined)) return false;
  const areOnFields = fieldLists.map((fields) => fields!.length > 0);
  const fromFirstToLast = areOnFields.slice(areOnFields.indexOf(true), areOnFields.lastIndexOf(true) + 1);
  return fromFirstToLast.every(Boolean) && new Set(fieldLists.flat()).size <= 1;
}

/** The error for a transaction that cannot run on a cluster, or undefined if it can. `staged` are its staged steps. */
function errorOnCluster<Raw>(
  steps: Step<Raw>[],
  staged: StagedStep<Raw>[],
  isUnderWatch: boolean,
): Error | undefined {
  if (steps.some(({ request }) => isMalformed(request))) return new CommandError(ABORTED);
  const failing = steps.find((step) => step.kind === 'failing');
  if (failing) return failing.failure;
  const { layout, request } = staged[0]!;
  const isOnOneKey = staged.length === steps.length && staged.every((step) => step.layout === layout);
  if (isOnOneKey && isOnOneField(staged.map(fieldsOfStep)) && !isUnderWatch) return undefined;
  const why =
    'can share a transaction on spread shards only with commands on the same field, and TTL commands on that key';
  return refusedAsSpread(request.name, layout, why);
}

/** Resolves to the results. A key's TTL and its shards are on different nodes, so the TTL commands are steps of their own. */
export async function runOnCluster<Raw>(
  session: Session<Raw>,
  steps: Step<Raw>[],
  layouts: readonly Layout[],
  isUnderWatch: boolean,
): Promise<(Raw | Error)[]> {
  const staged = steps.filter((step) => step.kind === 'staged');
  const error = errorOnCluster(steps, staged, isUnderWatch);
  if (error) {
    // The error stands only if the layouts are current, since a key that is plain by now would take the transaction.
    await Promise.all(layouts.map(assertCurrent));
    throw error;
  }

  const onField = staged.filter((step) => fieldsOfStep(step).length > 0);
  const results: (Raw | Error)[] = [];
  for (const step of staged) {
    if (onField.length === 1 || !onField.includes(step)) {
      results.push(await runByItself(session.relay.replies, step));
    } else if (step === onField[0]) {
      for (const result of await runOnOneShard(session, onField)) results.push(result);
    }
  }
  return results;
}

/**
 * Whether a key that `was` sharded is now a plain key of another type. A WRONGTYPE is then the command's real reply,
 * and no sign of a stale layout.
 */
async function isPlainOfOtherType(key: LiveKey, was: Layout): Promise<boolean> {
  const { manifest, keyType } = await key.reload();
  return restsOnPlain(manifest) && keyType !== 'none' && keyType !== was.manifest.type;
}

/** Runs steps on one field as one MULTI on its shard. */
function runOnOneShard<Raw>(
  { relay, caller }: Session<Raw>,
  steps: StagedStep<Raw>[],
): Promise<(Raw | Error)[]> {
  const key = new LiveKey(caller.connection, steps[0]!.layout.key.name);
  return key.follow('grow', async (layout) => {
    // Both are awaited even if one fails. Staging may drop the key's TTL, and must not do so after the attempt has
    // been given up.
    const [staged] = await allEnded([stageAll(relay, steps, () => layout), layout && assertCurrent(layout)]);
    const portions = steps.map((step) => staged.get(step)!);
    const commands = portions.flatMap((portion) => portion.commands);
    const transaction = [relay.prepare('MULTI', []), ...commands, relay.prepare('EXEC', [])];
    const ofExec = (await relay.sendTogether(transaction, portions[0]!.key)).at(-1)!;
    if (ofExec instanceof Error) throw ofExec;
    const ofCommands = relay.replies.itemsOf(ofExec)!;
    // A shard that refuses one refuses all.
    if (isRefusal(ofCommands[0]) && (layout || !(await isPlainOfOtherType(key, steps[0]!.layout)))) {
      throw ofCommands[0] as Error;
    }
    const results: (Raw | Error)[] = [];
    for (const [at, own] of sharedOut(ofCommands, portions).entries()) {
      results.push(...(await portions[at]!.resultsFrom(own)));
    }
    return results;
  });
}
