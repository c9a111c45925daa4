import { KeyshardError } from '../errors';
import { withDeadline } from '../waiting';
import { type Bytes, toText } from './bytes';
import type { Keyword } from './command';
import type { Connection } from './connection';
import { isTransient, unlessBlocked } from './failures';
import { rotated } from './fan-out';
import { sharingNextRun } from './shared-runs';
import { SLOT_COUNT } from './slots';
import type { Target } from './transport';

/** How long one node gets to say who owns the slots, before the next is asked. */
const SLOTS_WAIT_MS = 1000;

export interface Primary {
  readonly address: string;
  /** One of its slots. */
  readonly slot: number;
  readonly ranges: [first: number, last: number][];
  /** On a cluster: how many replicas could take its place, whether or not they are connected to it. */
  readonly standbys?: number;
}

export type Info = Partial<Record<string, string>>;

type SlotsReply = [first: number, last: number, ...nodes: [host: Bytes | null, port: number][]][];

function noReplica([host, port]: [Bytes | null, number]): never {
  throw new KeyshardError('UNAVAILABLE', `The primary ${host}:${port} has no replica that is in sync.`);
}

/** The primaries that own slots, in slot order, or under `usesReplicas` a replica in place of each. A single server owns them all. */
export async function primaries(connection: Connection): Promise<Primary[]> {
  if (!connection.isCluster) return [{ address: 'the server', slot: 0, ranges: [[0, SLOT_COUNT - 1]] }];
  const reply = await askForSlots(connection);
  const byAddress = new Map<string, Primary>();
  for (const [first, last, primary, ...replicas] of reply.sort((a, b) => a[0] - b[0])) {
    // The replicas are sorted because each node lists them in an order of its own.
    const [host, port] = (connection.usesReplicas ? replicas.sort()[0] : primary) ?? noReplica(primary!);
    const address = `${host ?? ''}:${port}`;
    if (!byAddress.has(address)) {
      byAddress.set(address, { address, slot: Number(first), ranges: [], standbys: replicas.length });
    }
    byAddress.get(address)!.ranges.push([Number(first), Number(last)]);
  }
  return [...byAddress.values()];
}

/**
 * Asks for CLUSTER SLOTS. Any node can answer, so they are tried from a random start, and one that is dead or hangs is
 * passed over.
 */
async function askForSlots(connection: Connection): Promise<SlotsReply> {
  // Until it is ready, a cluster client has only the addresses that it was given.
  const addresses = connection.isReady ? connection.transport.nodeAddresses() : [];
  for (const address of rotated(addresses)) {
    try {
      const request = connection.send<SlotsReply>({ address, slot: 0 }, 'CLUSTER', ['SLOTS']);
      const noAnswer = (): Error => new KeyshardError('UNAVAILABLE', `${address} does not answer.`);
      return await withDeadline(request, SLOTS_WAIT_MS, noAnswer);
    } catch (error) {
      if (!isTransient(error)) throw error;
    }
  }
  return connection.send(0, 'CLUSTER', ['SLOTS']);
}

/** One of a primary's slots, chosen by `seed`. */
export function slotOn({ ranges }: Primary, seed: number): number {
  const [first, last] = ranges[seed % ranges.length]!;
  return first + (seed % (last - first + 1));
}

export function owns(primary: Primary, slot: number): boolean {
  return primary.ranges.some(([first, last]) => slot >= first && slot <= last);
}

/** Undefined where INFO is blocked. */
export async function readInfo(
  connection: Connection,
  node: Primary,
  section?: Keyword,
): Promise<Info | undefined> {
  const reply = await unlessBlocked(connection.send<Bytes>(node, 'INFO', section ? [section] : []));
  if (reply === undefined) return undefined;
  const info = Object.create(null) as Info;
  for (const [, name, value] of toText(reply).matchAll(/^([^#:\r\n]+):(.*)$/gm)) info[name!] = value;
  return info;
}

/** Reads a value such as `keys=3,expires=0`. */
export function infoFields(value: string | undefined): Info {
  return Object.fromEntries((value ?? '').split(',').map((pair) => pair.split('=') as [string, string]));
}

export interface PrimaryInfo extends Primary {
  readonly info: Info | undefined;
}

const infoReads = sharingNextRun<PrimaryInfo[]>();

/**
 * Reads INFO from every primary. Callers that ask at the same time, as the moves of many keys do, share one reading.
 */
export function infoOfPrimaries(connection: Connection, section?: Keyword): Promise<PrimaryInfo[]> {
  return infoReads(connection, (section ?? '') as Bytes, async () =>
    Promise.all(
      (await primaries(connection)).map(async (node) => ({
        ...node,
        info: await readInfo(connection, node, section),
      })),
    ),
  );
}

export function replicasIn(info: Info): Info[] {
  return Object.keys(info)
    .filter((name) => /^slave\d+$/.test(name))
    .map((name) => infoFields(info[name]));
}

/** The acknowledged replication offset of each replica that is in sync. */
export function replicaOffsets(info: Info): number[] {
  return replicasIn(info)
    .filter((replica) => replica.state === 'online')
    .map((replica) => Number(replica.offset));
}

/** Epoch milliseconds on the node that owns `slot`. */
export async function serverTime(connection: Connection, slot: number): Promise<number> {
  const [seconds, micros] = await connection.send<[Bytes, Bytes]>(slot, 'TIME', []);
  return Number(seconds) * 1000 + Math.floor(Number(micros) / 1000);
}

/** Undefined where CONFIG is blocked, or the server has no such setting. */
export async function readConfig(
  connection: Connection,
  target: Target,
  setting: string,
): Promise<string | undefined> {
  const reply = await unlessBlocked(
    connection.send<Bytes[] | Info>(target, 'CONFIG', ['GET', setting as Bytes]),
  );
  return Array.isArray(reply) ? reply[1] : reply?.[setting];
}
