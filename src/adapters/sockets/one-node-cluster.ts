import { createHash } from 'node:crypto';
import { type Bytes, toBuffer, toBytes } from '../../redis/bytes';
import { SLOT_COUNT } from '../../redis/slots';
import type { Endpoint } from '../../redis/transport';
import { encode } from './resp';

// What a cluster client is told: that the proxy is the only node, and has every slot. It never learns of the real ones.

const LAST_SLOT = SLOT_COUNT - 1;

/** Makes the reply to a subcommand of CLUSTER. `own` is where the client reaches the proxy. */
export type Description = (own: Endpoint, protocol: number) => Buffer;

function idOf({ host, port }: Endpoint): Bytes {
  return toBytes(createHash('sha1').update(`${host}:${port}`).digest('hex'));
}

function text(lines: string): Buffer {
  return encode(toBytes(lines), 'text', 2);
}

const slots: Description = (own, protocol) => {
  const node = [toBytes(own.host), own.port, idOf(own)];
  return encode([[0, LAST_SLOT, node]], 'texts', protocol);
};

const shards: Description = (own, protocol) => {
  const { host, port } = own;
  const facts = {
    id: idOf(own),
    port,
    ip: host,
    endpoint: host,
    role: 'master',
    'replication-offset': 0,
    health: 'online',
  };
  const node = encode(Object.entries(facts).flat() as (Bytes | number)[], 'map', protocol);
  // The reply has one of Redis's shards: a map of its slots and its nodes. `encode` cannot nest maps, so the list of
  // nodes is encoded empty, its count is changed to 1, and the node is appended.
  const shard = toBytes(encode([toBytes('slots'), [0, LAST_SLOT], toBytes('nodes'), []], 'map', protocol));
  const upToNode = `*1\r\n${shard.replace(/\*0\r\n$/, '*1\r\n')}` as Bytes;
  return Buffer.concat([toBuffer(upToNode), node]);
};

const nodes: Description = (own) =>
  text(`${idOf(own)} ${own.host}:${own.port}@0 myself,master - 0 0 1 connected 0-${LAST_SLOT}\n`);

/**
 * CLUSTER INFO always says `ok`. Any other state could keep a client from connecting, though a dead node affects only
 * its own keys.
 */
const info: Description = () => {
  const facts = {
    state: 'ok',
    slots_assigned: SLOT_COUNT,
    slots_ok: SLOT_COUNT,
    slots_pfail: 0,
    slots_fail: 0,
    known_nodes: 1,
    size: 1,
    current_epoch: 1,
    my_epoch: 1,
  };
  const lines = Object.entries(facts).map(([name, value]) => `cluster_${name}:${value}\r\n`);
  return text(lines.join(''));
};

export const DESCRIPTIONS: ReadonlyMap<string, Description> = new Map([
  ['CLUSTER INFO', info],
  ['CLUSTER MYID', (own) => text(idOf(own))],
  ['CLUSTER NODES', nodes],
  ['CLUSTER SHARDS', shards],
  ['CLUSTER SLOTS', slots],
]);
