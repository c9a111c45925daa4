import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { createServer as createTlsServer, type TlsOptions } from 'node:tls';
import type { Scope } from '../execute/scope';
import { ClientSession } from './client-session';
import { Collectors } from './collectors';
import type { Servers } from '../adapters/sockets/servers';

const GRACE_MS = 10_000;
const KEEP_ALIVE_MS = 60_000;

export interface Listening {
  readonly host: string;
  readonly port: number;
  readonly tls?: TlsOptions;
}

/** A Redis endpoint whose keys in `scope` may be sharded. */
export class ProxyServer {
  private readonly listener: Server;
  private readonly sessions = new Set<ClientSession>();
  private readonly collectors: Collectors;
  /** Set once the proxy is closing. */
  private onEmpty: (() => void) | undefined;

  constructor(
    private readonly servers: Servers,
    private readonly scope: Scope,
    private readonly listening: Listening,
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
    servers.onFailover = () => {
      this.sessions.forEach((session) => session.destroy());
      this.collectors.reset();
    };
  }

  async listen(): Promise<AddressInfo> {
    const { listener, listening } = this;
    await once(listener.listen({ host: listening.host, port: listening.port, backlog: 4096 }), 'listening');
    // Such as a lack of file descriptors, which costs only that connection.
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
    const session: ClientSession = new ClientSession(
      socket,
      this.servers,
      this.scope,
      this.collectors,
      () => {
        this.sessions.delete(session);
        if (this.sessions.size === 0) this.onEmpty?.();
      },
    );
    this.sessions.add(session);
  }
}
