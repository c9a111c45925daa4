/* eslint-disable @typescript-eslint/no-require-imports -- see NODE_REDIS */
import { SENTINEL_NAME, type Site } from './deployment';
import { HOST } from './server';

/** The byte that begins each kind of value in RESP, by which a type mapping names it. */
export const RESP_TYPES = { BLOB_STRING: 36, SIMPLE_STRING: 43, NUMBER: 58, DOUBLE: 44, MAP: 37, SET: 126 };

/** The oldest and the newest node-redis that keyshard supports. Each is loaded when it is first used, as that is slow. */
export const NODE_REDIS = {
  get oldest() {
    return require('redis5');
  },
  get newest() {
    return require('redis');
  },
};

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
