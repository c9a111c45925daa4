import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import type { Primary } from '../redis/nodes';

const MOST_KEYS = 64;
/** The server ends the run by itself this long after the window, should this process die. */
const SPARE_SECONDS = 5;

/** What a node's HOTKEYS has found. */
export interface Tracked {
  /** Somebody else started the run, so it covers their window and not ours. */
  readonly isBorrowed: boolean;
  readonly keys: [name: Bytes, facts: { shareOfCpu?: number; bytesPerSecond?: number }][];
}

type Run = Record<string, unknown>;

/** The fields and values of a reply, which is a flat array or an object, depending on the protocol. */
function entriesOf(reply: unknown): [Bytes, unknown][] {
  if (!Array.isArray(reply)) return Object.entries(reply ?? {}) as [Bytes, unknown][];
  return Array.from({ length: reply.length / 2 }, (_, at) => [reply[2 * at] as Bytes, reply[2 * at + 1]]);
}

/** The fields of the latest run of the tracking. Null if there has been none. */
async function readRun(connection: Connection, node: Primary): Promise<Run | null> {
  const runs = await connection.send<unknown[] | null>(node, 'HOTKEYS', ['GET']);
  return runs && Object.fromEntries(entriesOf(runs[0]));
}

/** Starts a HOTKEYS run on a node. Resolves to false if the server refuses. */
async function startRun(
  connection: Connection,
  node: Primary,
  top: number,
  windowMs: number,
): Promise<boolean> {
  const count = Math.min(top, MOST_KEYS);
  const seconds = Math.ceil(windowMs / 1000) + SPARE_SECONDS;
  const request = connection.send(node, 'HOTKEYS', [
    'START',
    'METRICS',
    2,
    'CPU',
    'NET',
    'COUNT',
    count,
    'DURATION',
    seconds,
  ]);
  return (await unlessBlocked(request)) !== undefined;
}

async function removeRun(connection: Connection, node: Primary): Promise<void> {
  await Promise.all([
    unlessBlocked(connection.send(node, 'HOTKEYS', ['STOP'])),
    unlessBlocked(connection.send(node, 'HOTKEYS', ['RESET'])),
  ]);
}

/** When a run started, which is what tells one run from another. */
function startOf(run: Run | null): unknown {
  return run?.['collection-start-time-unix-ms'];
}

function keysIn(run: Run): Tracked['keys'] {
  const allMicros = Number(run['all-commands-all-slots-us']);
  const seconds = Number(run['collection-duration-ms']) / 1000;
  const keys: Tracked['keys'] = [];
  // In a run with no traffic or no duration these are 0 / 0, which counts as 0.
  for (const [name, micros] of entriesOf(run['by-cpu-time-us'])) {
    keys.push([name, { shareOfCpu: Math.min(1, Number(micros) / allMicros) || 0 }]);
  }
  for (const [name, bytes] of entriesOf(run['by-net-bytes'])) {
    keys.push([name, { bytesPerSecond: Number(bytes) / seconds || 0 }]);
  }
  return keys;
}

/**
 * Starts a HOTKEYS run on a node, and resolves to a function that reads its results and removes it. Resolves to
 * undefined if the server lacks or blocks HOTKEYS.
 * If the node has someone else's run, whether or not that has ended, the function reads it and leaves it as it is.
 */
export async function trackHotKeys(
  connection: Connection,
  node: Primary,
  top: number,
  windowMs: number,
): Promise<(() => Promise<Tracked | undefined>) | undefined> {
  const earlierRun = await unlessBlocked(readRun(connection, node));
  if (earlierRun === undefined) return undefined;
  const isOurs = earlierRun === null && (await startRun(connection, node, top, windowMs));
  const startedAt = isOurs ? startOf(await readRun(connection, node)) : undefined;
  return async () => {
    const run = await readRun(connection, node);
    if (!run) return undefined;
    const isStillOurs = isOurs && startOf(run) === startedAt;
    if (isStillOurs) await removeRun(connection, node);
    return { isBorrowed: !isStillOurs, keys: keysIn(run) };
  };
}
