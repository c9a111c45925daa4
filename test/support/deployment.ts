import { randomUUID } from 'node:crypto';
import * as ioredis from 'ioredis';
import { freePort, HOST, quiet, Server } from './server';
import type { Binary } from './redis-binary';
import { until, untilAccepted } from './wait';

export interface Site {
  kind: 'standalone' | 'cluster' | 'sentinel';
  ports: number[];
}

export const SENTINEL_NAME = 'main';

/** `library` is a copy of ioredis. Options that belong to a cluster's nodes are put there. */
export function connectTo(
  { kind, ports }: Site,
  options: Record<string, any> = {},
  library: any = ioredis,
): ioredis.Redis {
  const endpoints = ports.map((port) => ({ host: HOST, port }));
  if (kind === 'standalone') return quiet(new library.Redis({ ...endpoints[0], ...options }));
  if (kind === 'sentinel')
    return quiet(
      new library.Redis({ sentinels: endpoints, name: SENTINEL_NAME, failoverDetector: true, ...options }),
    );
  const {
    keyPrefix,
    scaleReads = 'master',
    enableAutoPipelining,
    retryDelayOnFailover = 100,
    ...redisOptions
  } = options;
  const clusterOptions = {
    ...(keyPrefix && { keyPrefix }),
    scaleReads,
    enableAutoPipelining,
    retryDelayOnFailover,
  };
  return quiet(new library.Cluster(endpoints, { ...clusterOptions, redisOptions }));
}

/** Servers that a test, the demo or a benchmark has started, and the clients that it has made for them. */
export class Deployment {
  readonly site: Site;
  private shared: ioredis.Redis | undefined;
  private readonly clients: { disconnect(): void }[] = [];

  constructor(
    kind: Site['kind'],
    readonly servers: Server[],
    readonly sentinels: Server[] = [],
  ) {
    this.site = { kind, ports: (kind === 'sentinel' ? sentinels : servers).map((server) => server.port) };
  }

  /** A client with default options. */
  get redis() {
    return (this.shared ??= this.connect());
  }

  get url() {
    const { kind, ports } = this.site;
    return kind === 'sentinel'
      ? `redis+sentinel://${HOST}:${ports[0]}/${SENTINEL_NAME}`
      : `redis://${HOST}:${ports[0]}`;
  }

  connect(options?: Record<string, any>, library?: any) {
    const client = connectTo(this.site, options, library);
    this.clients.push(client);
    return client;
  }

  /** Connects a node-redis client, which is closed with the others. */
  open(client: any): Promise<any> {
    this.clients.push({ disconnect: () => void (client.isOpen && client.destroy()) });
    return client.connect();
  }

  /** Makes an ACL user with `rules`, and resolves to its name. Its password is "secret". */
  async addUser(rules: string) {
    const username = `user-${randomUUID()}`;
    await this.onPrimaries((admin) =>
      admin.call('ACL', 'SETUSER', username, 'on', '>secret', ...rules.trim().split(/\s+/)),
    );
    return username;
  }

  async connectAs(rules: string) {
    return this.connect({ username: await this.addUser(rules), password: 'secret', enableReadyCheck: false });
  }

  async primaries() {
    const alive = this.servers.filter((server) => server.process.signalCode === null);
    const roles = await Promise.all(alive.map((server) => server.info('role')));
    return alive.filter((_, index) => roles[index] === 'master');
  }

  async onPrimaries<T>(action: (admin: ioredis.Redis) => Promise<T>) {
    return Promise.all((await this.primaries()).map((server) => action(server.admin)));
  }

  async keys(pattern = '*') {
    return (await this.onPrimaries((admin) => admin.keys(pattern))).flat().sort();
  }

  configure(...settings: (string | number)[]) {
    return Promise.all(this.servers.map((server) => server.admin.call('CONFIG', 'SET', ...settings)));
  }

  /** Waits until the replicas have all that was written so far. */
  async replicated() {
    for (const primary of await this.primaries()) {
      const due = Number(await primary.info('master_repl_offset'));
      const replicas = Number(await primary.info('connected_slaves'));
      await primary.admin.call('WAIT', replicas, 100);
      await until(
        'the replica has caught up',
        async () => replicas === 0 || Number(/offset=(\d+)/.exec((await primary.info('slave0'))!)![1]) >= due,
      );
    }
  }

  /** Waits until every primary has a replica that all who decide on a failover know of. */
  async readyToFailOver() {
    for (const { admin } of this.sentinels) {
      await until('the Sentinel sees the replica', async () => {
        const [known] = (await admin.call('SENTINEL', 'REPLICAS', SENTINEL_NAME)) as string[][];
        const valueOf = (name: string) => known![known!.indexOf(name) + 1];
        return known && valueOf('master-link-status') === 'ok' && valueOf('flags') === 'slave';
      });
    }
    for (const { admin } of this.site.kind === 'cluster' ? this.servers : []) {
      await until('the cluster is up', async () => {
        const nodes = (await admin.cluster('NODES')) as string;
        const isWhole =
          (nodes.match(/slave/g)?.length ?? 0) === this.servers.length - 3 && !nodes.includes('fail');
        // Where full coverage is not required, the state is 'ok' before a node knows every slot.
        return isWhole && /cluster_state:ok[^]*cluster_slots_ok:16384/.test(await admin.cluster('INFO'));
      });
    }
    return this;
  }

  /** Closes every client, so that no cached layout is left, and empties the servers. */
  async reset() {
    for (const client of this.clients.splice(0)) client.disconnect();
    await this.configure('maxmemory', 0, 'maxmemory-policy', 'noeviction');
    // keyshard treats a server that has evicted keys differently. Cached scripts can take megabytes, which a later test
    // of a full server would count as keys.
    await this.onPrimaries((admin) =>
      Promise.all([admin.flushall(), admin.config('RESETSTAT'), admin.script('FLUSH')]),
    );
    this.shared = undefined;
  }

  async stop() {
    for (const client of this.clients) client.disconnect();
    await Promise.all([...this.sentinels, ...this.servers].map((server) => server.stop()));
  }
}

export async function startStandalone(config: string[] = [], binary?: Binary) {
  return new Deployment('standalone', [await Server.start(config, [], binary)]);
}

export function replicaInSync(replica: Server) {
  return until('the replica is in sync', async () => (await replica.info('master_link_status')) === 'up');
}

export async function startCluster({ replicas = false, config = [] as string[] } = {}, binary?: Binary) {
  const settings = [
    'cluster-enabled yes',
    `cluster-node-timeout ${replicas ? 1000 : 15_000}`,
    'cluster-replica-validity-factor 0',
    ...config,
  ];
  const start = () => Server.start(async () => [...settings, `cluster-port ${await freePort()}`], [], binary);
  const servers = await Promise.all(Array.from({ length: replicas ? 6 : 3 }, start));
  const firstSlots = [0, 5461, 10_923, 16_384];

  for (const [index, { admin }] of servers.entries()) {
    await admin.call('CLUSTER', 'SET-CONFIG-EPOCH', index + 1);
    if (index < 3)
      await admin.call('CLUSTER', 'ADDSLOTSRANGE', firstSlots[index]!, firstSlots[index + 1]! - 1);
  }
  for (const [index, server] of servers.entries()) {
    const [, busPort] = await server.admin.config('GET', 'cluster-port');
    for (const other of servers.slice(0, index))
      await other.admin.call('CLUSTER', 'MEET', HOST, server.port, busPort!);
  }
  for (const [index, replica] of servers.slice(3).entries()) {
    const primaryId = await servers[index]!.admin.cluster('MYID');
    await untilAccepted('the replica knows its primary', /Unknown node/, () =>
      replica.admin.cluster('REPLICATE', primaryId),
    );
  }
  await Promise.all(servers.slice(3).map(replicaInSync));
  return new Deployment('cluster', servers).readyToFailOver();
}

export async function startSentinel() {
  const primary = await Server.start();
  const replica = await Server.start([`replicaof ${HOST} ${primary.port}`]);
  await replicaInSync(replica);
  const config = [
    `sentinel monitor ${SENTINEL_NAME} ${HOST} ${primary.port} 1`,
    `sentinel down-after-milliseconds ${SENTINEL_NAME} 1000`,
    `sentinel failover-timeout ${SENTINEL_NAME} 2000`,
  ];
  const sentinel = await Server.start(config, ['--sentinel']);
  return new Deployment('sentinel', [primary, replica], [sentinel]).readyToFailOver();
}
