import { setTimeout as sleep } from 'node:timers/promises';
import { wholeNumber } from '../../arguments';
import { hasCode, KeyshardError } from '../../errors';
import { formatDuration } from '../../quantities';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { monitor, type MonitorTarget, type SeenCommand } from '../../redis/monitor';
import { owns, primaries, type Primary, readInfo, replicasIn } from '../../redis/nodes';
import { slotOf } from '../../redis/slots';
import { describeCallers, type DirectCaller, DirectCalls, type Watched } from './direct-calls';

export const DEFAULT_REHEARSAL_MS = 3000;

/** MONITOR costs a server about as much as the commands themselves, so it sees no more than this in each period. */
const SLICE = { commands: 2500, bytes: 2_000_000 };
const PERIOD_MS = 250;
const ENOUGH_OF_THE_TIME = 0.8;

export interface RehearsalOptions {
  /** How long to watch for callers that the change would break. Default 3,000; 0 leaves only the watch during the move. */
  rehearseMs?: number;
  /** Neither rehearse, nor stop for code that calls a key directly. */
  allowDirectCalls?: boolean;
  signal?: AbortSignal;
}

export interface Rehearsal {
  /** How long it went on. 0 if no server allowed a look. */
  ms: number;
  /** Those who would fail after the change. */
  callers: DirectCaller[];
  /** What it could not see. */
  notices: string[];
}

export function rehearsalMs({
  rehearseMs = DEFAULT_REHEARSAL_MS,
  allowDirectCalls,
}: RehearsalOptions): number {
  return allowDirectCalls ? 0 : wholeNumber('rehearseMs', rehearseMs, 0, 2 ** 31 - 1);
}

export async function nodesOf(connection: Connection, watched: readonly Watched[]): Promise<Primary[]> {
  return (await primaries(connection)).filter((node) =>
    watched.some(({ key }) => key === undefined || owns(node, slotOf(key))),
  );
}

/** Reads that go to a replica do not show on its primary. */
async function withReplicas(connection: Connection, node: Primary): Promise<MonitorTarget[]> {
  const replicas = replicasIn((await readInfo(connection, node, 'REPLICATION')) ?? {}).map(
    ({ ip, port }) => ({ address: node.address, replica: { host: ip!, port: Number(port) } }),
  );
  return [node, ...replicas];
}

/** Resolves to the share of the time that it saw, or to undefined where MONITOR is blocked. */
async function sample(
  connection: Connection,
  target: MonitorTarget,
  ms: number,
  signal: AbortSignal | undefined,
  sorters: DirectCalls[],
): Promise<number | undefined> {
  const endAt = performance.now() + ms;
  const onCommand = (seen: SeenCommand): void => sorters.forEach((sorter) => sorter.see(seen));
  let watchedMs = 0;
  for (let leftMs = ms; leftMs >= 1 && !signal?.aborted; leftMs = endAt - performance.now()) {
    const seconds = await monitor(connection, target, { ...SLICE, ms: leftMs, signal }, onCommand);
    if (seconds === undefined) return undefined;
    watchedMs += seconds * 1000;
    const restMs = Math.min(PERIOD_MS - seconds * 1000, endAt - performance.now());
    if (restMs > 0) await sleep(restMs);
  }
  return watchedMs / ms;
}

/** Watches for calls that each change would break, in a way that fails nobody. */
export async function rehearse(
  connection: Connection,
  changes: readonly Watched[],
  ms: number,
  signal?: AbortSignal,
): Promise<Rehearsal[]> {
  const results = changes.map((): Rehearsal => ({ ms: 0, callers: [], notices: [] }));
  const watch = async (node: Primary, target: MonitorTarget): Promise<void> => {
    const { replica } = target;
    const sorters = changes.map((watched) => new DirectCalls(connection, watched, replica !== undefined));
    const where = replica ? `the replica ${replica.host}:${replica.port}` : node.address;
    const share = await sample(connection, target, ms, signal, sorters).catch((error: unknown) => {
      if (!replica || !hasCode(error, 'UNAVAILABLE')) throw error;
    });
    const notice =
      share === undefined
        ? `Nobody has checked that every caller on ${where} is upgraded: ${replica ? 'it cannot be watched from here' : 'MONITOR is blocked'}.`
        : share < ENOUGH_OF_THE_TIME &&
          `To spare ${where}, which is busy, it was watched for only ${formatDuration(share * ms)}. Rehearse for longer to find rare callers.`;
    const found = await Promise.all(
      sorters.map((sorter) => sorter.callers(false, replica ? undefined : node)),
    );
    results.forEach((result, at) => {
      if (share !== undefined) result.ms = ms;
      if (notice) result.notices.push(notice);
      if (sorters[at]!.hasLeftSomeOut) {
        result.notices.push(
          `So many connections to ${where} named matching keys that not all were checked. Narrow the pattern.`,
        );
      }
      result.callers.push(...found[at]!);
    });
  };
  await fanOutOver(await nodesOf(connection, changes), async (node) =>
    fanOutOver(await withReplicas(connection, node), (target) => watch(node, target)),
  );
  if (signal?.aborted) throw new KeyshardError('INTERRUPTED', 'Interrupted. Nothing was changed.');
  return results;
}

export function refuseCallers({ callers }: Rehearsal): void {
  if (callers.length === 0) return;
  const message = `The move cannot start, because these callers would then fail: ${describeCallers(callers)} To move regardless, pass --allow-direct-calls.`;
  throw Object.assign(new KeyshardError('MOVE_REFUSED', message), { callers });
}
