import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError, messageOf } from '../errors';
import type { Bytes } from './bytes';
import type { Connection } from './connection';
import type { Endpoint, Monitor } from './transport';

export interface SeenCommand {
  readonly database: number;
  /** An address, or 'lua' inside a script. */
  readonly client: string;
  /** The command's name and arguments as the client spelt them, with MONITOR's escapes. See `unescapeWord`. */
  readonly words: string[];
}

export interface MonitorLimits {
  readonly ms: number;
  /** The watch stops after this many commands, since MONITOR can halve a busy server's throughput. */
  readonly commands: number;
  readonly bytes?: number;
  readonly signal?: AbortSignal;
}

export interface MonitorTarget {
  /** The address of a primary. */
  readonly address: string;
  /** A replica to watch in place of that primary. */
  readonly replica?: Endpoint;
}

const ESCAPES: Record<string, string> = { n: '\n', r: '\r', t: '\t', a: '\x07', b: '\b' };

export function unescapeWord(word: string): Bytes {
  return word.replace(/\\(x[\da-f]{2}|.)/g, (_, escape: string) =>
    escape.length === 3 ? String.fromCharCode(parseInt(escape.slice(1), 16)) : (ESCAPES[escape] ?? escape),
  ) as Bytes;
}

/** A line is `time [database client] "word" "word"`. A quote inside a word is escaped, so `" "` parts them. */
function parseLine(line: string): SeenCommand {
  const start = line.indexOf('"');
  const [database, client] = line.slice(line.indexOf('[') + 1, start - 2).split(' ');
  const words = line
    .slice(start + 1, -1)
    .replaceAll('\\\\', '\\x5c')
    .replaceAll('\\"', '\\x22')
    .split('" "');
  return { database: Number(database), client: client!, words };
}

/** Reads MONITOR's lines for as long as `limits` allow. Resolves as `monitor` does. */
async function readLines(
  feed: Monitor,
  { ms, commands, bytes = Infinity, signal }: MonitorLimits,
  stop: AbortController,
  onCommand: (command: SeenCommand) => void,
): Promise<number | undefined> {
  let linesSeen = 0;
  let bytesSeen = 0;
  let hasEnded = false;
  const onLine = (line: string): void => {
    if (hasEnded) return;
    linesSeen++;
    bytesSeen += line.length;
    if (linesSeen === commands || bytesSeen > bytes) stop.abort();
    onCommand(parseLine(line));
  };
  if (!(await feed.start(onLine))) return undefined;

  const startedAt = performance.now();
  const stopped = AbortSignal.any(signal ? [stop.signal, signal] : [stop.signal]);
  await sleep(ms, undefined, { signal: stopped }).catch(() => undefined);
  hasEnded = true;
  return (performance.now() - startedAt) / 1000;
}

/** Watches one node on a connection of its own. Resolves to the seconds that it watched, or to undefined where MONITOR is blocked. */
export async function monitor(
  connection: Connection,
  node: MonitorTarget,
  limits: MonitorLimits,
  onCommand: (command: SeenCommand) => void,
): Promise<number | undefined> {
  const feed = connection.transport.openMonitor!(node.address, node.replica);
  const stop = new AbortController();
  const failure = feed.loss.then((cause): never => {
    const message = `There is no report, because the MONITOR connection to ${node.address} failed: ${messageOf(cause)}.`;
    throw new KeyshardError('UNAVAILABLE', message);
  });
  try {
    return await Promise.race([readLines(feed, limits, stop, onCommand), failure]);
  } finally {
    stop.abort();
    feed.close();
  }
}
