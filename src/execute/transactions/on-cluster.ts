import { assertCurrent } from '../../collections/checks';
import { LiveKey } from '../../collections/live-key';
import type { Layout } from '../../layout/stored-key';
import { isRefusal } from '../../protocol/move';
import type { Bytes } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import { allEnded } from '../../redis/fan-out';
import type { Piece } from '../../redis/script';
import type { Session } from '../session';
import { type StageableCall, stageAll } from './staged-calls';
import { ABORTED, isMalformed, refused, resultOf, runByItself, sharedOut, type Step } from './steps';

// A transaction on a sharded key where a MULTI must stay in one slot.

/**
 * Whether a cluster takes such commands: those on one field, next to each other, and TTL commands around them. Each
 * list has the fields of one command, which for a TTL command are none. Undefined stands for any other command.
 */
export function isOnOneField(fieldLists: (readonly Bytes[] | undefined)[]): boolean {
  if (fieldLists.includes(undefined)) return false;
  const areOnFields = fieldLists.map((fields) => fields!.length > 0);
  const fromFirstToLast = areOnFields.slice(areOnFields.indexOf(true), areOnFields.lastIndexOf(true) + 1);
  return fromFirstToLast.every(Boolean) && new Set(fieldLists.flat()).size <= 1;
}

/** The error for a transaction that cannot run on a cluster. `calls` are those of its steps that have one. */
function refusalOf(steps: Step<unknown>[], calls: StageableCall[], isUnderWatch: boolean): Error | undefined {
  if (steps.some(({ request }) => isMalformed(request))) return new CommandError(ABORTED);
  const failure = steps.find((step) => step.failure)?.failure;
  if (failure) return failure;
  const { layout } = calls[0]!;
  const isOnOneKey = calls.length === steps.length && calls.every((call) => call.layout === layout);
  if (isOnOneKey && isOnOneField(calls.map(({ fields }) => fields)) && !isUnderWatch) return undefined;
  return refused(
    steps.find(({ call }) => call)!.request.name,
    layout.key.name,
    'can share a transaction on a cluster only with commands on the same field, and TTL commands on that key',
  );
}

/** Resolves to the results. A key's TTL and its shards are on different nodes, so the TTL commands are steps of their own. */
export async function runOnCluster<Raw>(
  session: Session<Raw>,
  steps: Step<Raw>[],
  layouts: readonly Layout[],
  isUnderWatch: boolean,
): Promise<(Raw | Error)[]> {
  const calls = steps.flatMap(({ call }) => call ?? []);
  const refusal = refusalOf(steps, calls, isUnderWatch);
  if (refusal) {
    // A plain key would have taken it, and the layouts may be out of date.
    await Promise.all(layouts.map(assertCurrent));
    throw refusal;
  }

  const onField = calls.filter(({ fields }) => fields.length > 0);
  const results: (Raw | Error)[] = [];
  for (const call of calls) {
    if (onField.length === 1 || call.fields.length === 0) {
      results.push(await runByItself(session.relay.replies, call));
    } else if (call === onField[0]) {
      for (const result of await runOnOneShard(session, onField)) results.push(result);
    }
  }
  return results;
}

/** Any key of a piece, by which it finds its node. */
function keyOf({ name, args }: Piece): Bytes {
  return args[name === 'EVAL' ? 2 : 0] as Bytes;
}

/** Runs calls on one field as one MULTI on its shard. */
function runOnOneShard<Raw>(
  { relay, caller }: Session<Raw>,
  calls: StageableCall[],
): Promise<(Raw | Error)[]> {
  const key = new LiveKey(caller.connection, calls[0]!.layout.key.name);
  return key.follow('grow', async (layout) => {
    // Staging may drop the key's TTL, which an attempt that has been given up must not go on to do.
    const [staged] = await allEnded([stageAll(calls, () => layout), layout && assertCurrent(layout)]);
    const pieceLists = calls.map((call) => [...staged.get(call)!.pieces]);
    const pieces = pieceLists.flat();
    const commands = pieces.map(({ name, args }) => relay.prepare(name, [...args]));
    const transaction = [relay.prepare('MULTI', []), ...commands, relay.prepare('EXEC', [])];
    const ofExec = (await relay.sendTogether(transaction, keyOf(pieces[0]!))).at(-1)!;
    if (ofExec instanceof Error) throw ofExec;
    const ofPieces = relay.replies.itemsOf(ofExec)!;
    // A shard that refuses one refuses all.
    if (isRefusal(ofPieces[0])) throw ofPieces[0] as Error;
    const results: (Raw | Error)[] = [];
    for (const [at, own] of sharedOut(ofPieces, pieceLists).entries()) {
      const call = calls[at]!;
      results.push(await resultOf(relay.replies, call, staged.get(call)!, own));
    }
    return results;
  });
}
