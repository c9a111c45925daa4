import { assertCurrent } from '../collections/checks';
import { LiveKey } from '../collections/live-key';
import { CommandError } from '../commands/parsing';
import { isRefusal } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Session } from './command-job';
import { type StageableCall, stageAll } from './staged-calls';
import {
  ABORTED,
  isMalformed,
  refused,
  resultOf,
  runByItself,
  sharedOut,
  type Step,
} from './transaction-steps';

/** What a cluster takes: commands on one field, next to each other, and TTL commands, which have no field. */
export function isOnOneField(fieldLists: (readonly Bytes[] | undefined)[]): boolean {
  const shape = fieldLists.map((fields) => (!fields ? 'x' : fields.length > 0 ? 'f' : 't')).join('');
  return /^t*f*t*$/.test(shape) && new Set(fieldLists.flat()).size <= 1;
}

/** A key's TTL and its shards are on different nodes, so the TTL commands are steps of their own. */
export async function runOnCluster<Raw>(
  session: Session<Raw>,
  steps: Step<Raw>[],
  hasWatch: boolean,
): Promise<Raw> {
  const { wire } = session;
  if (steps.some(({ request }) => isMalformed(request))) throw new CommandError(ABORTED);
  for (const { failure } of steps) if (failure) throw failure;
  const { request, call: first } = steps.find(({ call }) => call) as Required<Step<Raw>>;
  const calls = steps.flatMap(({ call }) => (call?.layout === first.layout ? [call] : []));
  const onField = calls.filter(({ fields }) => fields.length > 0);
  if (calls.length < steps.length || !isOnOneField(calls.map(({ fields }) => fields)) || hasWatch) {
    throw refused(
      request.name,
      first.layout.key.name,
      'can share a transaction on a cluster only with commands on the same field, and TTL commands on that key',
    );
  }

  const results: (Raw | Error)[] = [];
  for (const call of calls) {
    if (onField.length > 1 && call === onField[0]) {
      for (const result of await runOnOneShard(session, onField)) results.push(result);
    } else if (onField.length === 1 || call.fields.length === 0) results.push(await runByItself(wire, call));
  }
  return wire.list(results);
}

async function runOnOneShard<Raw>(
  { wire, caller }: Session<Raw>,
  calls: StageableCall[],
): Promise<(Raw | Error)[]> {
  const key = new LiveKey(caller.connection, calls[0]!.layout.key.name);
  return key.follow('grow', async (layout) => {
    // Staging may drop the key's TTL, which an attempt that has been given up must not go on to do.
    const steps = [stageAll(calls, () => layout), Promise.resolve(layout && assertCurrent(layout))] as const;
    await Promise.allSettled(steps);
    const [plans] = await Promise.all(steps);
    const pieces = calls.map((call) =>
      plans.get(call)!.pieces.map(({ name, args }) => wire.request(name, args)),
    );
    const outcome = (
      await wire.sendTogether([wire.request('MULTI', []), ...pieces.flat(), wire.request('EXEC', [])])
    ).at(-1)!;
    if (outcome instanceof Error) throw outcome;
    const items = wire.itemsOf(outcome)!;
    // A shard that refuses one refuses all.
    if (isRefusal(items[0])) throw items[0] as Error;
    const results: (Raw | Error)[] = [];
    for (const [at, replies] of sharedOut(items, pieces).entries()) {
      results.push(await resultOf(wire, calls[at]!, plans.get(calls[at]!)!, replies));
    }
    return results;
  });
}
