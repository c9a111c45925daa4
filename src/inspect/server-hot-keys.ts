import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import type { Primary } from '../redis/nodes';

const MOST_KEYS = 64;
/** The server ends the run by itself this long after the window, should this process die. */
const SPARE_SECONDS = 5;

export interface Tracked {
  /** Somebody else started the run, so it covers their window and not ours. */
  readonly isBorrowed: boolean;
  readonly keys: [name: Bytes, facts: { shareOfCpu?: number; bytesPerSecond?: number }][];
}

function entriesOf(reply: unknown): [Bytes, unknown][] {
  if (!Array.isArray(reply)) return Object.entries(reply ?? {}) as [Bytes, unknown][];
  return Array.from({ length: reply.length / 2 }, (_, at) => [reply[2 * at] as Bytes, reply[2 * at + 1]]);
}

function trackedIn([run]: unknown[], isBorrowed: boolean): Tracked {
  const facts = Object.fromEntries(entriesOf(run));
  const [micros, seconds] = [
    Number(facts['all-commands-all-slots-us']),
    Number(facts['collection-duration-ms']) / 1000,
  ];
  return {
    isBorrowed,
    keys: [
      ...entriesOf(facts['by-cpu-time-us']).map(([name, used]): Tracked['keys'][number] => [
        name,
        { shareOfCpu: Math.min(1, Number(used) / micros) || 0 },
      ]),
      ...entriesOf(facts['by-net-bytes']).map(([name, bytes]): Tracked['keys'][number] => [
        name,
        { bytesPerSecond: Number(bytes) / seconds || 0 },
      ]),
    ],
  };
}

/**
 * Starts the server's own tracking, and resolves to the function that ends it; or to undefined where there is no
 * HOTKEYS. A run that someone else started, ended or not, is only read.
 */
export async function trackHotKeys(
  connection: Connection,
  node: Primary,
  top: number,
  windowMs: number,
): Promise<(() => Promise<Tracked | undefined>) | undefined> {
  const get = (): Promise<unknown[] | null> => connection.send(node, 'HOTKEYS', ['GET']);
  const before = await unlessBlocked(get());
  if (before === undefined) return undefined;
  const seconds = Math.ceil(windowMs / 1000) + SPARE_SECONDS;
  const start = [
    'START',
    'METRICS',
    2,
    'CPU',
    'NET',
    'COUNT',
    Math.min(top, MOST_KEYS),
    'DURATION',
    seconds,
  ] as const;
  const isOurs =
    before === null && (await unlessBlocked(connection.send(node, 'HOTKEYS', [...start]))) !== undefined;
  const startOf = (runs: unknown[] | null): unknown =>
    Object.fromEntries(entriesOf(runs?.[0]))['collection-start-time-unix-ms'];
  const startedAt = isOurs ? startOf(await get()) : undefined;
  return async () => {
    const runs = await get();
    if (!runs) return undefined;
    const isStillOurs = isOurs && startOf(runs) === startedAt;
    if (isStillOurs) {
      await Promise.all(
        (['STOP', 'RESET'] as const).map((step) => unlessBlocked(connection.send(node, 'HOTKEYS', [step]))),
      );
    }
    return trackedIn(runs, !isStillOurs);
  };
}
