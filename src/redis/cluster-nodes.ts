import type { Endpoint } from './transport';

/** One line of a reply of CLUSTER NODES. */
export interface ClusterNode {
  readonly id: string;
  readonly endpoint: Endpoint;
  /** It is the node that gave the reply. Only that one lists its migrations. */
  readonly isSelf: boolean;
  readonly epoch: string;
  /** Its ranges and its migrations, as they are written. */
  readonly slots: string[];
  readonly migrations: { readonly slot: number; readonly isOutgoing: boolean; readonly peerId: string }[];
}

/** A slot on its way out shows as [slot->-node], and one on its way in as [slot-<-node]. */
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
