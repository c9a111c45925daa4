import { randomUUID } from 'node:crypto';
import { KeyshardError } from '../errors';
import type { Bytes } from './bytes';
import { type ClusterNode, clusterNodesIn } from './cluster-nodes';
import type { Arg } from './command';
import type { Connection } from './connection';
import { CursorWalk } from './cursor-walk';
import { unlessBlocked } from './failures';
import { type Info, infoFields, primaries, type Primary, readInfo } from './nodes';

const KEYS_PER_SCAN = 500;
const MAX_ROUNDS = 5;

export function escapeGlob(literal: Bytes): Bytes {
  return literal.replace(/[\\*?[\]]/g, '\\$&') as Bytes;
}

/** What a primary of a cluster says of itself. */
interface View {
  readonly node: Primary;
  readonly info: Info | undefined;
  /** Undefined where CLUSTER NODES is blocked. */
  readonly self: ClusterNode | undefined;
}

async function viewOf(connection: Connection, node: Primary): Promise<View> {
  const info = await readInfo(connection, node, 'ALL');
  const table = await unlessBlocked(connection.send<Bytes>(node, 'CLUSTER', ['NODES']));
  return { node, info, self: clusterNodesIn(table ?? '').find(({ isSelf }) => isSelf) };
}

/**
 * Whether a node has a slot migration whose keys could move unnoticed. That is so if the other node owns no slot yet,
 * and so is not walked. It is also so if INFO is blocked, since the keys that arrive cannot then be counted.
 */
function mayMoveKeysUnseen({ info, self }: View, views: readonly View[]): boolean {
  const isWalked = (id: string): boolean => views.some((view) => view.self?.id === id);
  return self?.migrations.some(({ peerId }) => !info || !isWalked(peerId)) ?? false;
}

/** A mark for each primary, by address. The mark changes whenever another node may have handed keys to that primary. */
async function arrivalMarks(connection: Connection, nodes: Primary[]): Promise<Map<string, string>> {
  if (!connection.isCluster) return new Map(nodes.map(({ address }) => [address, '']));
  const views = await Promise.all(nodes.map((node) => viewOf(connection, node)));
  const markOf = (view: View): string => {
    if (mayMoveKeysUnseen(view, views)) return randomUUID();
    const { node, info, self } = view;
    const arrivals = infoFields(info?.['cmdstat_restore-asking']).calls;
    return JSON.stringify([node.ranges, self?.epoch, self?.slots, info?.run_id, arrivals]);
  };
  return new Map(views.map((view) => [view.node.address, markOf(view)]));
}

export interface KeyspaceOptions {
  match?: Bytes;
  /** Fail instead of walking a node again. It is for a caller that counts keys, and so must not get them twice. */
  onlyOnce?: boolean;
}

/** Finds every key that exists throughout, or fails. A name may repeat. */
export class KeyspaceWalk {
  constructor(
    private readonly connection: Connection,
    private readonly options: KeyspaceOptions = {},
  ) {}

  /** The primaries to walk: all of them, and then again those that were handed keys meanwhile. */
  async *rounds(): AsyncGenerator<Primary[]> {
    let walked = new Map<string, string>();
    for (let round = 0; ; round++) {
      const nodes = await primaries(this.connection);
      const marks = await arrivalMarks(this.connection, nodes);
      const due = nodes.filter(({ address }) => walked.get(address) !== marks.get(address));
      if (due.length === 0) return;
      if (round === (this.options.onlyOnce ? 1 : MAX_ROUNDS)) {
        throw cutShort('The cluster was rebalanced, or a node restarted or failed over,');
      }
      walked = marks;
      yield due;
    }
  }

  /** Pages of one node's key names. A page may be empty. */
  async *pagesOf(node: Primary): AsyncGenerator<Bytes[]> {
    const { connection } = this;
    const { match, onlyOnce } = this.options;
    const filter: Arg[] = match === undefined ? [] : ['MATCH', match];
    const walk = new CursorWalk(connection, 1, 1, (_, cursor, __, delivery) =>
      connection.send(node, 'SCAN', [cursor, ...filter, 'COUNT', KEYS_PER_SCAN], delivery),
    );
    while (!walk.isDone) {
      const [page] = await walk.next(KEYS_PER_SCAN);
      if (onlyOnce && walk.restarts > 0) throw cutShort(`Redis at ${node.address} restarted or failed over`);
      yield page?.items ?? [];
    }
  }

  async *pages(): AsyncGenerator<Bytes[]> {
    for await (const nodes of this.rounds()) for (const node of nodes) yield* this.pagesOf(node);
  }
}

function cutShort(event: string): KeyshardError {
  return new KeyshardError(
    'UNAVAILABLE',
    `${event} during the scan, so keys may have been missed. Run it again when Redis has settled.`,
  );
}
