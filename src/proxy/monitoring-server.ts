import { once } from 'node:events';
import { createServer, type IncomingMessage, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import type { Registry } from 'prom-client';
import { messageOf } from '../errors';
import type { Endpoint } from '../redis/transport';
import { metricsOf } from './metrics';
import type { ProxyServer } from './proxy-server';
import type { RedisHealth } from './redis-health';

interface Page {
  readonly status: number;
  readonly text: string;
  readonly type?: string;
}

/** Serves /metrics and /healthz over HTTP. */
export class MonitoringServer {
  private readonly listener: Server;
  private readonly registry: Registry;

  constructor(
    proxy: ProxyServer,
    private readonly health: RedisHealth,
  ) {
    this.registry = metricsOf(proxy, health);
    this.listener = createServer((request, response) => {
      void this.pageFor(request)
        .catch((error: unknown): Page => ({ status: 500, text: `${messageOf(error)}\n` }))
        .then(({ status, text, type = 'text/plain; charset=utf-8' }) => {
          response.writeHead(status, { 'content-type': type }).end(text);
        });
    });
  }

  async listen({ host, port }: Endpoint): Promise<AddressInfo> {
    const { listener } = this;
    await once(listener.listen({ host, port }), 'listening');
    // An error here, such as a lack of file descriptors, costs only one request and must not end the process.
    listener.on('error', () => undefined);
    return listener.address() as AddressInfo;
  }

  close(): void {
    this.listener.close();
    this.listener.closeAllConnections();
  }

  private async pageFor({ url = '' }: IncomingMessage): Promise<Page> {
    const { registry } = this;
    const [path] = url.split('?', 1);
    if (path === '/metrics') {
      return { status: 200, text: await registry.metrics(), type: registry.contentType };
    }
    if (path !== '/healthz') return { status: 404, text: 'There are /metrics and /healthz.\n' };
    const down = this.health.primaries.filter(({ isUp }) => !isUp);
    if (down.length === 0) return { status: 200, text: 'ok\n' };
    const lines = down.map(({ address }) => `Redis at ${address} cannot be reached.\n`);
    return { status: 503, text: lines.join('') };
  }
}
