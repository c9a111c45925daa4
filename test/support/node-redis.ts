import * as newest from 'redis';
import * as oldest from 'redis5';
import { SENTINEL_NAME, type Site } from './deployment';
import { HOST } from './server';

export const { RESP_TYPES } = newest;

/** The oldest and the newest node-redis that keyshard supports. */
export const NODE_REDIS: Record<'oldest' | 'newest', any> = { oldest, newest };

/** A client that has yet to connect. `ofNodes` are the options of each connection. */
export function nodeRedisFor({ kind, ports }: Site, library: any, { ofNodes, ...options }: any = {}) {
  const endpoints = ports.map((port) => ({ host: HOST, port }));
  const create = {
    standalone: () => library.createClient({ url: `redis://${HOST}:${ports[0]}`, ...ofNodes, ...options }),
    cluster: () =>
      library.createCluster({
        rootNodes: endpoints.map((socket) => ({ socket })),
        defaults: ofNodes,
        ...options,
      }),
    sentinel: () =>
      library.createSentinel({
        name: SENTINEL_NAME,
        sentinelRootNodes: endpoints,
        nodeClientOptions: ofNodes,
        ...options,
      }),
  };
  return create[kind]().on('error', () => undefined);
}

/** `sendCommand`, which each kind of client gives other arguments. */
export function sendTo(client: any, words: (string | Buffer)[], key = words[1]): Promise<any> {
  if (client.masters) return client.sendCommand(key, false, words);
  return client.getMasterNode || client.release
    ? client.sendCommand(false, words)
    : client.sendCommand(words);
}
