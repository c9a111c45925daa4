import { setTimeout as sleep } from 'node:timers/promises';
import { wholeNumber } from '../../arguments';
import { hasCode, KeyshardError } from '../../errors';
import { formatDuration } from '../../quantities';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { monitor, type MonitorTarget, type SeenCommand } from '../../redis/monitor';
import { owns, primaries, type Primary, readInfo, replicasIn } from '../../redis/nodes';
import { slotOf } from '../../redis/slots';
import { describeCallers } from './advice';
import { type DirectCaller, DirectCalls, type Watched } from './direct-calls';

const DEFAULT_REHEARSAL_MS = 3000;

/** MONITOR costs a server about as much as the commands themselves, so it is stopped after this much in each period. */
const MOST_PER_PERIOD = { commands: 2500, bytes: 2_000_000 };
const PERIOD_MS = 250;
/** A rehearsal that watched a server for less than this share of its time says so. */
const ENOUGH_OF_THE_TIME = 0.8;

export interface RehearsalOptions {
  /** How long to watch for callers that the change would break. Default 3,000; 0 leaves only the watch during the move. */
  rehearseMs?: number;
  /**
   * Skip the rehearsal, and go on even if code calls the key directly, or has left a note of a call that would then be
   * refused.
   */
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

/** The primaries that can have any of the watched keys. */
export async function nodesOf(connection: Connection, watched: readonly Watched[]): Promise<Primary[]> {
  return (await primaries(connection)).filter((node) =>
    watched.some(({ key }) => key === undefined || owns(node, slotOf(key))),
  );
}

/** A primary and its replicas. All are watched, since reads that go to a replica do not show on its primary. */
async function withReplicas(connection: Connection, node: Primary): Promise<MonitorTarget[]> {
  const info = await readInfo(connection, node, 'REPLICATION');
  const replicas = replicasIn(info ?? {}).map(({ ip, port }) => ({
    address: node.address,
    replica: { host: ip!, port: Number(port) },
  }));
  return [node, ...replicas];
}

/** Shows one server's commands to `finders`, for `ms`. Resolves to the share of that time that it saw, or to undefined where MONITOR is blocked. */
async function sample(
  connection: Connection,
  target: MonitorTarget,
  ms: number,
  signal: AbortSignal | undefined,
  finders: DirectCalls[],
): Promise<number | undefined> {
  const endAt = performance.now() + ms;
  const onCommand = (seen: SeenCommand): void => {
    for (const finder of finders) finder.see(seen);
  };
  let watchedMs = 0;
  for (let leftMs = ms; leftMs >= 1 && !signal?.aborted; leftMs = endAt - performance.now()) {
    const seconds = await monitor(connection, target, { ...MOST_PER_PERIOD, ms: leftMs, signal }, onCommand);
    if (seconds === undefined) return undefined;
    watchedMs += seconds * 1000;
    const restMs = Math.min(PERIOD_MS - seconds * 1000, endAt - performance.now());
    if (restMs > 0) await sleep(restMs);
  }
  return watchedMs / ms;
}

function nameOf({ address, replica }: MonitorTarget): string {
  return replica ? `the replica ${replica.host}:${replica.port}` : address;
}

/** What to tell the user of a server that was watched for only `share` of the time, or not at all. */
function coverageNotice(target: MonitorTarget, share: number | undefined, ms: number): string | undefined {
  if (share === undefined) {
    const why = target.replica ? 'it cannot be watched from here' : 'MONITOR is blocked';
    return `Nobody has checked that every caller on ${nameOf(target)} is upgraded: ${why}.`;
  }
  if (share >= ENOUGH_OF_THE_TIME) return undefined;
  return `To spare ${nameOf(target)}, which is busy, it was watched for only ${formatDuration(share * ms)}. Rehearse for longer to find rare callers.`;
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
    const finders = changes.map((watched) => new DirectCalls(connection, watched, replica !== undefined));
    const share = await sample(connection, target, ms, signal, finders).catch((error: unknown) => {
      // A replica's address may be one that only its primary can reach.
      if (replica && hasCode(error, 'UNAVAILABLE')) return undefined;
      throw error;
    });
    const notice = coverageNotice(target, share, ms);
    const found = await Promise.all(
      finders.map((finder) => finder.callers(false, replica ? undefined : node)),
    );
    results.forEach((result, at) => {
      if (share !== undefined) result.ms = ms;
      if (notice) result.notices.push(notice);
      if (finders[at]!.hasLeftSomeOut) {
        result.notices.push(
          `So many connections to ${nameOf(target)} named matching keys that not all were checked. Narrow the pattern.`,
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
  // The override is offered only if every caller is direct: those may be tools that can fail for a while. An upgraded
  // caller is the application itself.
  const override = callers.some(({ upgraded }) => upgraded)
    ? ''
    : ' To move regardless, pass --allow-direct-calls.';
  const message = `The move cannot start, because these callers would then fail: ${describeCallers(callers)}${override}`;
  throw Object.assign(new KeyshardError('MOVE_REFUSED', message), { callers });
}
