import type { Endpoint } from './transport';

/** One line of a reply of CLUSTER NODES. */
export interface ClusterNode {
  readonly id: string;
  readonly endpoint: Endpoint;
  /** Whether this is the node that gave the reply. Only that node's line lists migrations. */
  readonly isSelf: boolean;
  readonly epoch: string;
  /** The node's slot ranges and migrations, as the reply spells them. */
  readonly slots: string[];
  readonly migrations: { readonly slot: number; readonly isOutgoing: boolean; readonly peerId: string }[];
}

/**
 * Parses a reply of CLUSTER NODES. A slot on its way out shows as [slot->-node], and one on its way in as
 * [slot-<-node].
 */
export function clusterNodesIn(table: string): ClusterNode[] {
  return table.split('\n').flatMap((line) => {
    const [id, address = '', flags, , , , epoch, , ...slots] = line.trim().split(' ');
    const [, host, port] = /^(\S*):(\d+)@/.exec(address) ?? [];
    if (host === undefined) return [];
    const migrations = Array.from(
      line.matchAll(/\[(\d+)-([<>])-(\w+)\]/g),
      ([, slot, direction, peerId]) => ({
        slot: Number(slot),
        isOutgoing: direction === '>',
        peerId: peerId!,
      }),
    );
    const isSelf = flags!.includes('myself');
    return [{ id: id!, endpoint: { host, port: Number(port) }, isSelf, epoch: epoch!, slots, migrations }];
  });
}
