import { memoryOf } from '../../collections/memory-usage';
import { parseCompanion } from '../../layout/names';
import { formatBytes } from '../../quantities';
import { inBatchesByCount } from '../../redis/batches';
import { type Bytes, toText } from '../../redis/bytes';
import { clusterNodesIn } from '../../redis/cluster-nodes';
import { Connection } from '../../redis/connection';
import { unlessBlocked } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { type Primary, primaries } from '../../redis/nodes';
import { commandLine, quoted, redisCliArguments, redisCliLine, shellWord } from '../../redis/quoting';
import { sharingNextRun } from '../../redis/shared-runs';
import type { Endpoint } from '../../redis/transport';

// A slot is *open* while a rebalance moves it. MIGRATE times out on a big key, and the slot then stays open for good.
// keyshard's scripts cannot run in an open slot, so it has to be put back before that key can be split.

export interface OpenSlot {
  readonly slot: number;
  /** The node that still owns it. */
  readonly from: Endpoint;
  readonly to: Endpoint;
  /** A primary that told of it. */
  readonly via: Primary;
}

/** What an operator needs to know of an open slot. */
interface SlotAdvice {
  /** Whole sentences, which lead up to the commands. */
  problem: string;
  /** Shell commands that put the slot back, in order. */
  commands: string[];
}

/** The most keys of a slot that are listed on each node, and the most whose size is looked at. */
const MOST_KEYS = 100_000;
const MOST_MEASURED = 2000;
const MIGRATE_TIMEOUT_MS = 60_000;

function addressOf({ host, port }: Endpoint): string {
  return `${host}:${port}`;
}

/** Reads a reply of CLUSTER NODES. */
function openSlotsIn(table: string, via: Primary): OpenSlot[] {
  const nodes = clusterNodesIn(table);
  const self = nodes.find(({ isSelf }) => isSelf);
  return (self?.migrations ?? []).flatMap(({ slot, isOutgoing, peerId }) => {
    const own = self!.endpoint;
    const other = nodes.find(({ id }) => id === peerId)?.endpoint;
    if (!other) return [];
    return [isOutgoing ? { slot, from: own, to: other, via } : { slot, from: other, to: own, via }];
  });
}

const lookups = sharingNextRun<OpenSlot[] | undefined>();

/** Undefined where CLUSTER NODES is blocked. Keys that are planned at the same time share a look. */
export function openSlots(connection: Connection): Promise<OpenSlot[] | undefined> {
  if (!connection.isCluster) return Promise.resolve([]);
  return lookups(connection, '' as Bytes, async () => {
    const lists = await fanOutOver(await primaries(connection), async (node) => {
      const table = await unlessBlocked(connection.send<Bytes>(node, 'CLUSTER', ['NODES']));
      return table === undefined ? undefined : openSlotsIn(toText(table), node);
    });
    if (lists.includes(undefined)) return undefined;
    return [...new Map(lists.flat().map((open) => [open!.slot, open!])).values()];
  });
}

/**
 * Lists the slot's keys on one node. It opens a connection of its own, since a node that is being filled may own no
 * slot yet, and the client may then not know that node.
 */
async function keysOn(connection: Connection, { slot, via }: OpenSlot, node: Endpoint): Promise<Bytes[]> {
  const direct = Connection.over(connection.transport.openNode!(via.address, node));
  try {
    return await direct.send<Bytes[]>(0, 'CLUSTER', ['GETKEYSINSLOT', slot, MOST_KEYS]);
  } finally {
    direct.close();
  }
}

/** Says which key is most likely to hold the slot up. */
async function describeBiggest(connection: Connection, names: Bytes[]): Promise<string> {
  const measured = await fanOutOver(names.slice(0, MOST_MEASURED), async (name) => ({
    name,
    bytes: (await memoryOf(connection, [name])) ?? 0,
  }));
  const [biggest] = measured.sort((a, b) => b.bytes - a.bytes);
  if (!biggest || biggest.bytes === 0) return '';
  const own = parseCompanion(biggest.name);
  const size = formatBytes(biggest.bytes);
  if (!own?.suffix.endsWith(':frozen')) {
    return ` The biggest key left in it is ${quoted(biggest.name)}, of about ${size}.`;
  }
  return ` The biggest key left in it is an old copy of ${quoted(own.key)}, of about ${size}, which \`${commandLine('cleanup', own.key)}\` frees once the slot is back.`;
}

/**
 * The shell commands that put an open slot back. `moved` are the keys that only the new node has. `doubles` are on both
 * nodes, because their MIGRATE timed out after they had arrived. Clients use the owner's copy of a double, so the new
 * node's copy is removed.
 */
function commandsFor({ slot, from, to }: OpenSlot, moved: Bytes[], doubles: Bytes[]): string[] {
  const cli = ({ host, port }: Endpoint): string => `redis-cli -h ${shellWord(host)} -p ${port}`;
  const migrate = [
    'MIGRATE',
    from.host,
    String(from.port),
    '',
    '0',
    String(MIGRATE_TIMEOUT_MS),
    'KEYS',
  ] as Bytes[];
  return [
    ...doubles.map((name) => `printf '%s\\n' ASKING ${redisCliLine(['UNLINK' as Bytes, name])} | ${cli(to)}`),
    `${cli(from)} CLUSTER SETSLOT ${slot} STABLE`,
    ...Array.from(
      inBatchesByCount(moved),
      (batch) => `${cli(to)} ${redisCliArguments([...migrate, ...batch])}`,
    ),
    `${cli(to)} CLUSTER SETSLOT ${slot} STABLE`,
  ];
}

export async function adviceOn(connection: Connection, open: OpenSlot): Promise<SlotAdvice> {
  const { slot, from, to } = open;
  const [left, arrived] = await Promise.all([keysOn(connection, open, from), keysOn(connection, open, to)]);
  const isLeft = new Set(left);
  const moved = arrived.filter((name) => !isLeft.has(name));
  const doubles = arrived.filter((name) => isLeft.has(name));
  const gap =
    moved.length > 0 ? ' Paste them together: the keys that had moved look absent until they are back.' : '';
  const problem =
    `Slot ${slot} is half moved, from ${addressOf(from)} to ${addressOf(to)}.${await describeBiggest(connection, left)} ` +
    `If the rebalance is going on, wait for it. If it is stuck, stop it and put the slot back with these commands.${gap}`;
  return { problem, commands: commandsFor(open, moved, doubles) };
}
