import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { createServer as createTlsServer, type TlsOptions } from 'node:tls';
import type { Scope } from '../execute/scope';
import type { Endpoint } from '../redis/transport';
import { ClientSession, type Shared } from './client-session';
import { Collectors } from './collectors';
import { ReplyMemory } from './reply-memory';
import { Tally } from './tally';
import type { Servers } from '../adapters/sockets/servers';

const GRACE_MS = 10_000;
const KEEP_ALIVE_MS = 60_000;

export interface Listening {
  readonly host: string;
  readonly port: number;
  readonly tls?: TlsOptions;
  /** The address that cluster clients are told to use. By default it is the one that each has connected to. */
  readonly announced?: Endpoint;
}

/** A Redis endpoint whose keys in `scope` may be sharded. */
export class ProxyServer {
  readonly tally = new Tally();
  private readonly listener: Server;
  private readonly sessions = new Set<ClientSession>();
  private readonly collectors: Collectors;
  private readonly shared: Shared;
  /** Set once the proxy is closing. */
  private onEmpty: (() => void) | undefined;

  constructor(
    servers: Servers,
    scope: Scope,
    private readonly listening: Listening,
    readonly memory = new ReplyMemory(),
  ) {
    const options = {
      allowHalfOpen: true,
      noDelay: true,
      keepAlive: true,
      keepAliveInitialDelay: KEEP_ALIVE_MS,
    };
    const accept = (socket: Socket): void => this.accept(socket);
    this.listener = listening.tls
      ? createTlsServer({ ...options, ...listening.tls }, accept)
      : createServer(options, accept);
    this.collectors = new Collectors(servers.control, scope);
    const { collectors, tally } = this;
    this.shared = { servers, scope, collectors, memory, tally, announced: listening.announced };
    // After a failover under Sentinel, every connection still leads to the old primary, so all are closed.
    servers.onPrimariesChange(() => {
      if (servers.isCluster) return;
      this.sessions.forEach((session) => session.destroy());
      collectors.reset();
    });
  }

  get clientCount(): number {
    return this.sessions.size;
  }

  async listen(): Promise<AddressInfo> {
    const { listener, listening } = this;
    await once(listener.listen({ host: listening.host, port: listening.port, backlog: 4096 }), 'listening');
    // An error here, such as a lack of file descriptors, costs only one connection and must not end the process.
    listener.on('error', () => undefined);
    return listener.address() as AddressInfo;
  }

  /** Takes no more commands, and finishes those that it has. */
  async close(): Promise<void> {
    const { sessions } = this;
    this.listener.close();
    const timer = setTimeout(() => sessions.forEach((session) => session.destroy()), GRACE_MS);
    await new Promise<void>((resolve) => {
      this.onEmpty = resolve;
      if (sessions.size === 0) resolve();
      sessions.forEach((session) => session.finish());
    });
    clearTimeout(timer);
    this.collectors.close();
  }

  private accept(socket: Socket): void {
    if (this.onEmpty) {
      socket.destroy();
      return;
    }
    const session: ClientSession = new ClientSession(socket, this.shared, () => {
      this.sessions.delete(session);
      if (this.sessions.size === 0) this.onEmpty?.();
    });
    this.sessions.add(session);
  }
}
